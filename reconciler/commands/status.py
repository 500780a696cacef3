"""`reconciler status`: fetches the running daemon's report."""

import asyncio
import os
from contextlib import suppress

import aiohttp
from pydantic import ValidationError

from reconciler.base import http
from reconciler.base.errors import ReconcilerError, UnreadableError, reason
from reconciler.base.files import MIB
from reconciler.config import Config
from reconciler.incidents import historyfile
from reconciler.output.status import StatusReport

LIMIT = 256 * MIB
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_NO_DAEMON = "Check `systemctl status gpu-cgroup-reconciler`. `reconciler once --dry-run` needs no daemon."


async def status(config: Config) -> StatusReport:
    """Root gets the full report from the daemon's Unix socket. Other users get what the TCP port serves."""
    seconds, failures = max(config.source_timeout, 5), []
    directory = config.paths.history
    # In a pod, ask the pod's daemon first. A pod on standby has no socket, so the host's daemon answers.
    is_pod = config.kubernetes.defer_to_host
    own, other = (
        (historyfile.POD_SOCKET, historyfile.SOCKET)
        if is_pod
        else (historyfile.SOCKET, historyfile.POD_SOCKET)
    )
    for name in (own, other):
        with suppress(FileNotFoundError, PermissionError), historyfile.socket_path(directory, name) as path:
            try:
                return await _ask("http://localhost/status", path, seconds)
            except UnreadableError as error:
                if name == own:
                    failures.append(f"{directory}/{name} ({error})")
    if address := config.address:
        host, port = _LOOPBACK.get(address[0], address[0]), address[1]
        host = f"[{host}]" if ":" in host else host
        try:
            return await _ask(f"http://{host}:{port}/status", None, seconds)
        except UnreadableError as error:
            failures.append(f"{host}:{port} ({error})")
    places = " or ".join(failures) or f"{directory}/{own}, and `listen` is off"
    raise ReconcilerError(f"no daemon answers at {places}", _NO_DAEMON)


async def _ask(url: str, socket: str | None, seconds: float) -> StatusReport:
    try:
        async with asyncio.timeout(seconds), http.session(socket, LIMIT) as session:
            response = await session.get(url, allow_redirects=False)
            code, body = response.status, await response.read()
    except OSError as error:
        raise UnreadableError(os.strerror(error.errno) if error.errno else reason(error)) from error
    except aiohttp.ClientError as error:
        raise UnreadableError("the response is cut short, or is not HTTP") from error
    try:
        return StatusReport.model_validate_json(body)
    except ValidationError as error:
        raise UnreadableError(f"the response, with HTTP status {code}, is not a status report") from error
