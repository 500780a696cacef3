"""Docker's API, for what the bundle lacks: names, labels, device requests and events."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import quote

from reconciler.base import unixhttp
from reconciler.base.errors import UnreadableError, reason
from reconciler.base.files import MIB
from reconciler.base.health import Health
from reconciler.base.text import encodable
from reconciler.base.threads import imported
from reconciler.core import ids
from reconciler.core.model import OPT_OUT, DeviceRequest, DockerFacts
from reconciler.sources import pods

T = TypeVar("T")

LIMIT = 16 * MIB

_LABELS = pods.KEYS | {OPT_OUT, f"annotation.{OPT_OUT}"}
_EVENTS = json.dumps({"type": ["container"], "event": ["start", "update", "rename", "unpause"]})
_PARALLEL = 8
_LONGEST_LABEL = 512  # Kubernetes' names have at most 253 characters


def facts_from(inspected: Mapping[str, Any]) -> DockerFacts:
    labels = (inspected.get("Config") or {}).get("Labels") or {}
    requests = []
    for request in (inspected.get("HostConfig") or {}).get("DeviceRequests") or ():
        driver = request.get("Driver")
        if driver == "nvidia" or (
            not driver and any("gpu" in group for group in request.get("Capabilities") or ())
        ):
            listed = ids.split(",".join(request.get("DeviceIDs") or ()))
            if listed or request.get("Count"):
                requests.append(DeviceRequest(listed, int(request.get("Count") or 0)))
    return DockerFacts(
        encodable(inspected["Name"].removeprefix("/")),
        {key: encodable(str(value)[:_LONGEST_LABEL]) for key, value in labels.items() if key in _LABELS},
        tuple(requests),
    )


class Docker:
    """Every call ends once Docker has been silent for the timeout, and fails only with UnreadableError.

    Only events use aiodocker, because importing it takes longer than auditing a whole node.
    """

    def __init__(self, socket: str, seconds: float, health: Health | None = None) -> None:
        self.socket = socket
        self.seconds = seconds
        self.health = health or Health("docker")
        self._slots = asyncio.Semaphore(_PARALLEL)
        self._answered_at = 0.0

    async def _ask(self, path: str, read: Callable[[Any], T]) -> T | None:
        """Returns None if Docker answers 404."""
        try:
            status, body = await self._get(path)
            if status not in (HTTPStatus.OK, HTTPStatus.NOT_FOUND):
                raise UnreadableError(f"it answers {status}: {body[:200].decode(errors='replace').strip()}")
            answer = read(json.loads(body)) if status == HTTPStatus.OK else None
        except Exception as error:  # the answer may have any shape
            raise self.health.failed(f"cannot ask Docker at {self.socket}: {reason(error)}") from error
        self.health.up()
        return answer

    async def _get(self, path: str) -> tuple[int, bytes]:
        """The wait for a slot counts against the timeout only while Docker answers nobody."""
        asked_at = time.monotonic()
        async with self._slots:
            left = max(asked_at, self._answered_at) + self.seconds - time.monotonic()
            async with asyncio.timeout(left):
                answer = await unixhttp.get(self.socket, path, LIMIT)
        self._answered_at = time.monotonic()
        return answer

    async def inspect(self, container: str) -> DockerFacts | None:
        """None for a container that Docker does not know."""
        return await self._ask(f"/containers/{quote(container, safe='')}/json", facts_from)

    async def ping(self) -> None:
        await self._ask("/containers/json?limit=1", len)

    async def versions(self) -> dict[str, str]:
        """The version of each component: Engine, containerd, runc."""
        return await self._ask("/version", _versions_from) or {}

    async def events(self, since: float | None = None) -> AsyncIterator[str]:
        """The ids of containers that changed, until the stream breaks. aiodocker never reconnects."""
        await load_library()
        import aiodocker

        client: Any = aiodocker.Docker(url=f"unix://{self.socket}")  # its events are untyped
        try:
            subscriber = client.events.subscribe(
                filters=_EVENTS, **({"since": f"{since:.6f}"} if since else {})
            )
            while event := await subscriber.get():
                if isinstance(event, dict) and isinstance(actor := event.get("Actor"), dict):
                    yield str(actor.get("ID"))
        finally:
            # stop() raises whatever broke the stream; the caller's next request will report that.
            await asyncio.gather(client.events.stop(), return_exceptions=True)
            await asyncio.gather(client.close(), return_exceptions=True)
        self.health.down("its event stream ended")

    async def close(self) -> None:
        """Each request closes its own connection, so there is nothing to release."""


async def load_library() -> None:
    """Imports aiodocker without C extensions or CA certificates, which would cost 4 MiB."""
    libraries = ("AIOHTTP", "FROZENLIST", "MULTIDICT", "PROPCACHE", "YARL")
    in_python = {f"{name}_NO_EXTENSIONS": "1" for name in libraries}
    await imported("aiodocker", in_python | {"SSL_CERT_FILE": os.devnull})


def _versions_from(answer: Mapping[str, Any]) -> dict[str, str]:
    return {str(part["Name"]): str(part["Version"]) for part in answer.get("Components") or ()}
