"""Who may ask the TCP port. The probes' routes name nobody and are open, and every other needs a credential.

With TLS the port gets an event loop of its own, in a background thread. A handshake takes up to milliseconds
of CPU and clients can have 128 of them due at once, which on the main loop would hold up a repair.
"""

import asyncio
import socket
from asyncio.sslproto import SSLProtocol
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn

from aiohttp import web

from reconciler.base.threads import in_thread
from reconciler.config import Config, Http
from reconciler.daemon import server
from reconciler.daemon.credentials import Credentials

OPEN_ROUTES = ("/healthz", "/readyz")

Route = Callable[[str], Coroutine[Any, Any, web.Response]]


async def serve(listener: socket.socket, config: Config, route: Route) -> None:
    """`route` always runs on the caller's event loop."""
    loop, credentials = asyncio.get_running_loop(), Credentials(config.http, config.source_timeout)

    async def answer(request: web.BaseRequest) -> web.Response:
        is_admitted = request.path in OPEN_ROUTES or credentials.admit(
            request.headers.get("Authorization", ""), has_certificate=bool(request.get_extra_info("peercert"))
        )
        if not is_admitted:
            text = "this needs a bearer token or a client certificate; see docs/security.md#the-port\n"
            return web.Response(status=401, text=text, headers={"WWW-Authenticate": "Bearer"})
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(route(request.path), loop))

    with listener:
        await credentials.refresh()
        async with asyncio.TaskGroup() as tasks:
            if config.http != Http():
                tasks.create_task(credentials.follow())
            if config.http.cert_file:
                # asyncio's buffer for each client is 256 KiB, so idle ones could use up a pod's memory.
                SSLProtocol.max_size = server.MAX_REQUEST
                await _on_another_loop(partial(server.serve_on, listener, answer, lambda: credentials.tls))
            else:
                await server.serve_on(listener, answer)


async def _on_another_loop(work: Callable[[], Coroutine[Any, Any, NoReturn]]) -> None:
    """Cancelling this cancels the work, and waits for it to end."""
    stop, log_error = Future[None](), asyncio.get_running_loop().get_exception_handler()
    stop.set_running_or_notify_cancel()  # so that the other loop cannot cancel it

    async def work_until_stopped() -> None:
        asyncio.get_running_loop().set_exception_handler(log_error)
        async with asyncio.TaskGroup() as tasks:
            working = tasks.create_task(work())
            await asyncio.wrap_future(stop)
            working.cancel()

    running = in_thread(lambda: asyncio.run(work_until_stopped()))
    try:
        await asyncio.shield(running)
    finally:
        stop.set_result(None)
        await asyncio.wait([running])
