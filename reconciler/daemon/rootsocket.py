"""Serves the HTTP routes on a Unix socket that only root can open. There, /status gives full details."""

import asyncio
import errno
import logging
import os
import socket
from contextlib import suppress
from functools import partial
from typing import NoReturn

from reconciler.base.errors import reason
from reconciler.base.threads import BlockingCalls
from reconciler.daemon import http
from reconciler.history import file

RETRY = (1.0, 30.0)  # the first and the longest wait

log = logging.getLogger(__name__)


async def serve(directory: str, answer: http.Answer, *, is_pod: bool) -> NoReturn:
    name = file.POD_SOCKET if is_pod else file.SOCKET
    calls, pause = BlockingCalls[str, socket.socket](), RETRY[0]
    # The history's health already reports an unwritable directory, so this logs at debug level.
    while isinstance(
        listener := await calls.run_one("listen", partial(_listen, directory, name), RETRY[1]), Exception
    ):
        log.debug("cannot listen on %s/%s: %s", directory, name, reason(listener))
        await asyncio.sleep(pause)
        pause = min(2 * pause, RETRY[1])
    await http.serve_on(listener, answer)


def _listen(directory: str, name: str) -> socket.socket:
    file.make_directory(directory)
    listener = socket.socket(socket.AF_UNIX)
    try:
        with file.socket_path(directory, name) as path:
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
