"""The read-only HTTP server, on a port and on a Unix socket that only root can open.

It shares the event loop with repairs, so no client may take much of its time. aiohttp would accept every
waiting client at once, and read whatever they send. So we accept them one at a time, limit their number and
the size of a request, and give each a deadline.
"""

import asyncio
import errno
import logging
import os
import re
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from aiohttp import web

from reconciler.base.errors import ReconcilerError, reason
from reconciler.base.threads import BlockingCalls, in_thread
from reconciler.base.waiting import Backoff
from reconciler.incidents import historyfile

MAX_CLIENTS = 128
MAX_REQUEST = 8192
DEADLINE = 10.0
ADMIT_GAP = 0.002
READ_GAP = 0.05  # limits the wake-ups that a slow client can cause
BIND_RETRY = 2.0
SOCKET_RETRY = (1.0, 30.0)  # the first and the longest wait
RENDER_SHARE = 0.02  # of one CPU, for each page

_HEAD = re.compile(rb"\s*\S.*?\n\r?\n", re.DOTALL)  # empty lines may come first (RFC 9112, 2.2)

_Clients = dict["_Client", asyncio.Task[None]]  # oldest first, each with the task that sets it up
Answer = Callable[[web.BaseRequest], Awaitable[web.Response]]

log = logging.getLogger(__name__)


async def listen_when_free(address: tuple[str, int]) -> socket.socket:
    """Retries while the port is in use, because a port conflict must not stop the daemon."""
    is_logged = False
    while True:
        try:
            return listen(address)
        except ReconcilerError as error:
            if not is_logged:
                log.error("%s", error, extra={"hint": f"{error.hint} Repairs continue in the meantime."})
            is_logged = True
            await asyncio.sleep(BIND_RETRY)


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


async def serve_root(directory: str, answer: Answer, *, is_pod: bool) -> NoReturn:
    name = historyfile.POD_SOCKET if is_pod else historyfile.SOCKET
    calls, backoff = BlockingCalls[str, socket.socket](), Backoff(*SOCKET_RETRY)
    bind = partial(_listen_as_root, directory, name)
    while isinstance(listener := await calls.run_one("listen", bind, SOCKET_RETRY[1]), Exception):
        # The history's health already reports an unwritable directory.
        log.debug("cannot listen on %s/%s: %s", directory, name, reason(listener))
        await asyncio.sleep(backoff.next())
    await serve_on(listener, answer)


def _listen_as_root(directory: str, name: str) -> socket.socket:
    historyfile.make_directory(directory)
    listener = socket.socket(socket.AF_UNIX)
    try:
        with historyfile.socket_path(directory, name) as path:
            with socket.socket(socket.AF_UNIX) as client:
                client.setblocking(False)
                if client.connect_ex(path) in (0, errno.EAGAIN):
                    raise OSError(errno.EADDRINUSE, "another daemon listens there")
            with suppress(FileNotFoundError):
                os.unlink(path)
            listener.bind(path)
            os.chmod(path, 0o600)  # nobody can connect before `listen`
        listener.listen()
        listener.setblocking(False)
    except BaseException:
        listener.close()
        raise
    return listener


async def serve_on(
    listener: socket.socket, answer: Answer, tls: Callable[[], ssl.SSLContext | None] | None = None
) -> NoReturn:
    """`tls` gives the context for each new client. While it has none, nobody is served."""
    loop, server = (
        asyncio.get_running_loop(),
        web.Server(partial(_respond, answer), access_log=None, lingering_time=0),
    )
    clients: _Clients = {}
    with listener:
        try:
            while True:
                with suppress(OSError):
                    connection, _ = await loop.sock_accept(listener)
                    if len(clients) >= MAX_CLIENTS:
                        next(iter(clients)).drop()  # so that idle clients cannot lock others out
                    context = tls() if tls else None
                    if tls and not context:
                        connection.close()
                    else:
                        _Client(server, clients, connection, context)
                await asyncio.sleep(ADMIT_GAP)
        finally:
            for client in list(clients):
                client.drop()


class _Client(asyncio.BufferedProtocol):
    """Holds one connection to the limits, handshake included, and passes its request's head on to aiohttp."""

    def __init__(
        self,
        server: web.Server,
        clients: _Clients,
        connection: socket.socket,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._handler = server()
        self._clients = clients
        self._buffer, self._size = bytearray(MAX_REQUEST), 0
        self._transport: asyncio.Transport | None = None
        self._deadline = self._loop.call_later(DEADLINE, self.drop)
        clients[self] = self._loop.create_task(self._connect(connection, tls))

    async def _connect(self, connection: socket.socket, tls: ssl.SSLContext | None) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: self, connection, ssl=tls)
        except OSError as error:
            log.debug("a client's handshake failed: %s", reason(error))
            self._forget()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        self._handler.connection_made(transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return memoryview(self._buffer)[self._size :]

    def buffer_updated(self, nbytes: int) -> None:
        assert self._transport
        self._size += nbytes
        self._transport.pause_reading()
        if head := _HEAD.match(self._buffer, 0, self._size):
            self._handler.data_received(head[0])  # no route takes a body, or a second request
        elif self._size == MAX_REQUEST:
            self.drop()
        else:
            self._loop.call_later(READ_GAP, self._transport.resume_reading)

    def connection_lost(self, error: Exception | None) -> None:
        self._forget()
        self._handler.connection_lost(error)

    def drop(self) -> None:
        if self._transport:
            self._transport.abort()
        elif connecting := self._clients.get(self):
            connecting.cancel()
        self._forget()

    def _forget(self) -> None:
        self._clients.pop(self, None)
        self._deadline.cancel()


async def _respond(answer: Answer, request: web.BaseRequest) -> web.Response:
    try:
        is_reading = request.method in ("GET", "HEAD")
        response = await answer(request) if is_reading else web.Response(status=405, text="read-only\n")
    except Exception as error:
        log.error("cannot answer a request: %s: %s", type(error).__name__, reason(error))
        response = web.Response(status=500, text="see the daemon's log\n")
    response.headers["Allow"] = "GET, HEAD"
    response.force_close()
    return response


class Page:
    """It is rendered in a thread, with a cap on its CPU use however many clients ask."""

    def __init__(self, prepare: Callable[[], Callable[[], bytes]]) -> None:
        """`prepare` runs on the event loop, takes the values, and returns the call that renders them."""
        self._prepare = prepare
        self._rendering = asyncio.Lock()
        self._page = b""
        self._rendered_at = self._next_at = 0.0

    async def render(self) -> bytes:
        """Returns a page that is no older than the request.

        Frequent requests wait, and share one rendering.
        """
        asked_at = time.monotonic()
        async with self._rendering:
            if self._rendered_at < asked_at:
                await asyncio.sleep(min(self._next_at - time.monotonic(), 1.0))
                started, render = time.monotonic(), self._prepare()
                self._page, seconds = await in_thread(lambda: _timed(render))
                self._rendered_at, self._next_at = started, started + seconds / RENDER_SHARE
        return self._page


def _timed(render: Callable[[], bytes]) -> tuple[bytes, float]:
    """The page, and the CPU time that it took."""
    started = time.thread_time()
    return render(), time.thread_time() - started
