"""A small read-only HTTP server that cannot delay a repair.

It shares the event loop with repairs. A general-purpose server would accept every waiting client at once.
This one accepts them one at a time, limits their number, and gives each a deadline. h11 does the parsing.
"""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple, NoReturn

import h11

from reconciler.base.errors import ReconcilerError, reason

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
    """Retries while the port is in use, because a port conflict must not stop the daemon."""
    is_logged = False
    while True:
        try:
            listener = listen(address)
        except ReconcilerError as error:
            if not is_logged:
                log.error("%s", error, extra={"hint": f"{error.hint} Repairs continue in the meantime."})
            is_logged = True
            await asyncio.sleep(BIND_RETRY)
        else:
            await serve_on(listener, answer)


def listen(address: tuple[str, int]) -> socket.socket:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    try:
        listener = socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        raise ReconcilerError(
            f"cannot listen on {address[0]}:{address[1]}: {reason(error).partition(' (')[0]}",
            "Stop the program that uses the port, or change `listen` in the config.",
        ) from error
    listener.setblocking(False)
    log.info("serving metrics on %s:%d", *listener.getsockname()[:2])
    return listener


async def serve_on(listener: socket.socket, answer: Answer) -> NoReturn:
    loop = asyncio.get_running_loop()
    clients: dict[asyncio.Task[None], socket.socket] = {}
    with listener:
        try:
            while True:
                with suppress(OSError):
                    client, _ = await loop.sock_accept(listener)
                    if len(clients) >= MAX_CLIENTS:
                        # Drop the oldest client, so that idle clients cannot lock others out.
                        next(iter(clients)).cancel()
                    task = asyncio.create_task(_serve_client(client, answer))
                    clients[task] = client
                    task.add_done_callback(lambda done: clients.pop(done).close())
                await asyncio.sleep(ADMIT_GAP)
        finally:
            for task in clients:
                task.cancel()


async def _serve_client(client: socket.socket, answer: Answer) -> None:
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        async with asyncio.timeout(DEADLINE):
            try:
                request = await _read_request(client)
            except h11.RemoteProtocolError:
                await loop.sock_sendall(client, _encoded(Response(400, b"bad request\n")))
                return
            if request:
                response = await _respond(request, answer)
                await loop.sock_sendall(client, _encoded(response, with_body=request.method != b"HEAD"))


async def _read_request(client: socket.socket) -> h11.Request | None:
    """Returns None if the client disconnects or sends too much."""
    received = b""
    while chunk := await asyncio.get_running_loop().sock_recv(client, MAX_REQUEST):
        received += chunk
        if len(received) > MAX_REQUEST:
            break
        connection = h11.Connection(h11.SERVER)
        # We answer one request and close, as in HTTP/1.0, which lets a simple probe leave out Host.
        connection.receive_data(received.replace(b" HTTP/1.1", b" HTTP/1.0", 1))
        if isinstance(event := connection.next_event(), h11.Request):
            return event
        await asyncio.sleep(25 * ADMIT_GAP)  # limits the wake-ups that a slow client can cause
    return None


async def _respond(request: h11.Request, answer: Answer) -> Response:
    if request.method not in (b"GET", b"HEAD"):
        return Response(405, b"read-only\n")
    try:
        return await answer(request.target.decode("latin-1").partition("?")[0])
    except Exception as error:
        log.error("cannot answer a request: %s: %s", type(error).__name__, reason(error))
        return Response(500, b"see the daemon's log\n")


def _encoded(response: Response, *, with_body: bool = True) -> bytes:
    headers = [
        ("Content-Type", response.content_type),
        ("Content-Length", str(len(response.body))),
        ("Allow", "GET, HEAD"),
        ("Connection", "close"),
    ]
    head = h11.Response(
        status_code=response.status, headers=headers, reason=HTTPStatus(response.status).phrase
    )
    return (h11.Connection(h11.SERVER).send(head) or b"") + (response.body if with_body else b"")
