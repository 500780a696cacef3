"""Docker's API, for what the bundle lacks: names, labels, device requests and events."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from reconciler.base.errors import UnreadableError, reason
from reconciler.core import ids
from reconciler.core.model import OPT_OUT, DeviceRequest
from reconciler.sources import pods

if TYPE_CHECKING:
    import aiodocker

_LABELS = pods.KEYS | {OPT_OUT, f"annotation.{OPT_OUT}"}
_EVENTS = json.dumps({"type": ["container"], "event": ["start", "update", "rename", "unpause"]})
_PARALLEL = 8


class DockerFacts(NamedTuple):
    name: str
    labels: Mapping[str, str]
    requests: tuple[DeviceRequest, ...]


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
                requests.append(DeviceRequest(listed, request.get("Count") or 0))
    return DockerFacts(
        inspected["Name"].removeprefix("/"),
        {key: value for key, value in labels.items() if key in _LABELS},
        tuple(requests),
    )


class Docker:
    """Every call ends within the timeout, and fails only with UnreadableError."""

    def __init__(self, socket: str, seconds: float) -> None:
        self.socket = socket
        self._seconds = seconds
        self._client: aiodocker.Docker | None = None
        self._turns = asyncio.Semaphore(_PARALLEL)

    def _connect(self) -> "aiodocker.Docker":
        import aiodocker

        return aiodocker.Docker(url=f"unix://{self.socket}")

    @asynccontextmanager
    async def _asking(self) -> AsyncIterator["aiodocker.Docker"]:
        self._client = self._client or self._connect()
        try:
            async with asyncio.timeout(self._seconds), self._turns:
                yield self._client
        except Exception as error:  # aiodocker passes on aiohttp's, json's and its own
            raise UnreadableError(f"cannot ask Docker at {self.socket}: {reason(error)}") from error

    async def inspect(self, container: str) -> DockerFacts | None:
        """None for a container that Docker does not know."""
        async with self._asking() as client:
            from aiodocker import DockerError

            try:
                return facts_from(await client.containers.container(container).show())
            except DockerError as error:
                if error.status != 404:
                    raise
        return None

    async def ping(self) -> None:
        async with self._asking() as client:
            await client.containers.list(limit=1)

    async def versions(self) -> dict[str, str]:
        """The version of each component: Engine, containerd, runc."""
        async with self._asking() as client:
            answer = await client.version()
            return {part["Name"]: part["Version"] for part in answer.get("Components") or ()}

    async def events(self) -> AsyncIterator[str]:
        """The ids of containers that changed, until the stream breaks. aiodocker never reconnects."""
        client: Any = self._connect()  # its events are untyped
        try:
            subscriber = client.events.subscribe(filters=_EVENTS)
            while event := await subscriber.get():
                yield str((event.get("Actor") or {}).get("ID"))
        finally:
            # stop() raises whatever broke the stream; the caller's next question will report that.
            await asyncio.gather(client.events.stop(), return_exceptions=True)
            await asyncio.gather(client.close(), return_exceptions=True)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()
