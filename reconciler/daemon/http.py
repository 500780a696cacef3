"""A read-only HTTP server that cannot crowd out a repair.

It shares the repairs' event loop, since a thread would hold the interpreter's lock for milliseconds at a
time. A general server takes on every waiting client at once; this one admits them one by one, keeps only
so many, and gives each a deadline.
"""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple, NoReturn

from reconciler.base.errors import reason

MAX_CLIENTS = 128
MAX_REQUEST = 8192
DEADLINE = 10.0
ADMIT_GAP = 0.002
BIND_RETRY = 2.0

log = logging.getLogger(__name__)


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


Answer = Callable[[str], Awaitable[Response]]


async def serve(address: tuple[str, int], answer: Answer) -> NoReturn:
    loop = asyncio.get_running_loop()
    clients: dict[asyncio.Task[None], socket.socket] = {}
    with await _bind(address) as listener:
        try:
            while True:
                with suppress(OSError):
                    client, _ = await loop.sock_accept(listener)
                    if len(clients) >= MAX_CLIENTS:
                        next(
                            iter(clients)
                        ).cancel()  # the oldest, so that idle clients cannot lock others out
                    task = asyncio.create_task(_talk(client, answer))
                    clients[task] = client
                    task.add_done_callback(lambda done: clients.pop(done).close())
                await asyncio.sleep(ADMIT_GAP)
        finally:
            for task in clients:
                task.cancel()


async def _bind(address: tuple[str, int]) -> socket.socket:
    """Keeps trying: whoever holds the port must not be able to stop the repairs."""
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    said = False
    while True:
        try:
            listener = socket.create_server(address, family=family, backlog=1024)
        except OSError as error:
            if not said:
                hint = "Stop what holds the port, or change `listen`. Repairs go on meanwhile."
                cause = reason(error).partition(" (")[0]
                log.error("cannot listen on %s:%d: %s", *address, cause, extra={"hint": hint})
            said = True
            await asyncio.sleep(BIND_RETRY)
        else:
            listener.setblocking(False)
            log.info("serving metrics on %s:%d", *listener.getsockname()[:2])
            return listener


async def _talk(client: socket.socket, answer: Answer) -> None:
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        async with asyncio.timeout(DEADLINE):
            request = b""
            while b"\n\n" not in request.replace(b"\r", b""):
                if request:
                    await asyncio.sleep(25 * ADMIT_GAP)  # a client that drips bytes gets few wake-ups
                chunk = await loop.sock_recv(client, MAX_REQUEST)
                request += chunk
                if not chunk or len(request) > MAX_REQUEST:
                    return
            words = request.partition(b"\n")[0].decode("latin-1").split()
            if len(words) != 3:
                response = Response(400, b"bad request\n")
            elif words[0] not in ("GET", "HEAD"):
                response = Response(405, b"read-only\n")
            else:
                response = await answer(words[1].partition("?")[0])
            head = (
                f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}\r\n"
                f"Content-Type: {response.content_type}\r\nContent-Length: {len(response.body)}\r\n"
                "Allow: GET, HEAD\r\nConnection: close\r\n\r\n"
            )
            await loop.sock_sendall(client, head.encode() + (b"" if words[:1] == ["HEAD"] else response.body))
