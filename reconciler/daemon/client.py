"""Asks the running daemon, for the commands."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from reconciler.base.errors import UnreadableError, reason
from reconciler.base.files import MIB
from reconciler.config import Config
from reconciler.incidents import historyfile

M = TypeVar("M", bound=BaseModel)

LIMIT = 256 * MIB


def sockets(config: Config) -> Sequence[str]:
    """In a pod, its own daemon comes first. A pod on standby has no socket, so the host's daemon answers."""
    names = historyfile.SOCKET, historyfile.POD_SOCKET
    return names[::-1] if config.kubernetes.defer_to_host else names


async def ask_as_root(config: Config, socket: str, route: str, model: type[M]) -> M | None:
    """None if we cannot reach the history's directory. Raises UnreadableError."""
    directory = config.paths.history
    with suppress(FileNotFoundError, PermissionError), historyfile.socket_path(directory, socket) as path:
        return await ask(config, f"http://localhost{route}", model, path)
    return None


async def ask(config: Config, url: str, model: type[M], socket: str | None = None) -> M:
    """Raises UnreadableError."""
    import aiohttp

    from reconciler.base import http

    try:
        async with asyncio.timeout(max(config.source_timeout, 5)), http.session(socket, LIMIT) as session:
            response = await session.get(url, allow_redirects=False)
            code, body = response.status, await response.read()
    except OSError as error:
        raise UnreadableError(os.strerror(error.errno) if error.errno else reason(error)) from error
    except aiohttp.ClientError as error:
        raise UnreadableError("the response is cut short, or is not HTTP") from error
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        raise UnreadableError(f"the response, with HTTP status {code}, is not a status report") from error
