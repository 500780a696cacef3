"""Asks the running daemon, for the commands."""

import asyncio
import hashlib
import os
import re
import ssl
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from reconciler.base.errors import ReconcilerError, UnreadableError, reason
from reconciler.base.files import MIB
from reconciler.config import Config
from reconciler.daemon import credentials
from reconciler.incidents import historyfile

M = TypeVar("M", bound=BaseModel)

LIMIT = 256 * MIB

_AS_ROOT = "Run the command with sudo: root's socket needs no credential. See docs/security.md#the-port."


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


async def ask_port(config: Config, address: str, route: str, model: type[M]) -> M:
    """Sends the token if we may read it. Raises UnreadableError, or ReconcilerError if refused."""
    import aiohttp

    files, headers = config.http, {}
    if files.token_file:
        with suppress(UnreadableError):
            headers["Authorization"] = f"Bearer {credentials.read_token(files.token_file)}"
    if not files.cert_file:
        return await ask(config, f"http://{address}{route}", model, headers=headers)
    # The certificate seldom names this address, so the server must show the very one in the config.
    pinned = aiohttp.Fingerprint(_digest_of(files.cert_file))
    return await ask(config, f"https://{address}{route}", model, headers=headers, ssl=pinned)


def _digest_of(path: str) -> bytes:
    """The SHA-256 of the first certificate in the file."""
    try:
        first = re.search(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", credentials.read(path), re.DOTALL)
        return hashlib.sha256(ssl.PEM_cert_to_DER_cert(first[0] if first else "")).digest()
    except (UnreadableError, ValueError) as error:
        cause = error if isinstance(error, UnreadableError) else f"{path} is not in PEM"
        raise ReconcilerError(f"cannot check the port's certificate: {cause}", _AS_ROOT) from error


async def ask(config: Config, url: str, model: type[M], socket: str | None = None, **options: Any) -> M:
    """The options are those of aiohttp's request. Raises UnreadableError."""
    import aiohttp

    from reconciler.base import http

    try:
        async with asyncio.timeout(max(config.source_timeout, 5)), http.session(socket, LIMIT) as session:
            response = await session.get(url, allow_redirects=False, **options)
            code, body = response.status, await response.read()
    except (aiohttp.ClientSSLError, aiohttp.ServerFingerprintMismatch) as error:
        raise UnreadableError("the server does not show the certificate in http.cert_file") from error
    except OSError as error:
        raise UnreadableError(os.strerror(error.errno) if error.errno else reason(error)) from error
    except aiohttp.ClientError as error:
        raise UnreadableError("the response is cut short, or is not HTTP") from error
    if code == 401:
        raise ReconcilerError(f"{url} needs the daemon's token or a client certificate", _AS_ROOT)
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        raise UnreadableError(f"the response, with HTTP status {code}, is not a status report") from error
