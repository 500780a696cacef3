"""Docker's API, for what the bundle lacks: names, labels, device requests and events."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from reconciler.base.errors import reason
from reconciler.base.files import MIB
from reconciler.base.health import Health
from reconciler.base.text import encodable
from reconciler.config import Paths
from reconciler.core import ids
from reconciler.core.container import OPT_OUT, RESTART, DeviceRequest, DockerFacts
from reconciler.sources import pods

T = TypeVar("T")

LIMIT = 16 * MIB

_LABELS = pods.KEYS | {prefix + key for key in (OPT_OUT, RESTART) for prefix in ("", "annotation.")}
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


class DockerCdi(NamedTuple):
    folders: tuple[str, ...]  # where it looks for specs; there are none while CDI is off
    devices: tuple[str, ...]  # those that it has found there; older releases do not say


class Docker:
    """Every call ends once Docker has been silent for the timeout, and fails only with UnreadableError."""

    def __init__(self, paths: Paths, health: Health, seconds: Callable[[], float]) -> None:
        self.health = health
        self._paths = paths
        self._seconds = seconds
        self._slots = asyncio.Semaphore(_PARALLEL)
        self._answered_at = 0.0
        self._api_version = "auto"

    @property
    def is_installed(self) -> bool:
        paths = self._paths
        return os.path.exists(paths.docker_socket) or os.path.isdir(paths.on_host("/run/docker/netns"))

    @property
    def is_running(self) -> bool:
        """Judged without connecting, which could start it. A custom socket counts if it exists."""
        paths = self._paths
        is_default = paths.docker_socket == paths.on_host("/run/docker.sock")
        return os.path.exists(paths.on_host("/run/docker.pid") if is_default else paths.docker_socket)

    async def inspect(self, container_id: str) -> DockerFacts | None:
        """None for a container that Docker does not know."""
        return await self._ask(
            lambda client: client.containers.container(quote(container_id, safe="")).show(), facts_from
        )

    async def ping(self) -> None:
        await self._ask(lambda client: client.containers.list(limit=1), len)

    async def versions(self) -> dict[str, str]:
        """The version of each component: Engine, containerd, runc."""
        return await self._ask(lambda client: client.version(), _versions_from) or {}

    async def cdi(self) -> DockerCdi:
        return await self._ask(lambda client: client.system.info(), _cdi_from) or DockerCdi((), ())

    async def events(self, since: float) -> AsyncIterator[str]:
        """The ids of containers that changed, until the stream breaks. aiodocker never reconnects."""
        async with self._client() as client:
            try:
                subscriber = client.events.subscribe(filters=_EVENTS, since=f"{since:.6f}")
                while event := await subscriber.get():
                    if isinstance(event, dict) and isinstance(actor := event.get("Actor"), dict):
                        yield str(actor.get("ID"))
            finally:
                # stop() raises whatever broke the stream; the caller's next request will report that.
                await asyncio.gather(client.events.stop(), return_exceptions=True)
        self._api_version = "auto"  # it may come back as another release
        self.health.down("its event stream ended")

    async def _ask(self, request: Callable[[Any], Awaitable[Any]], read: Callable[[Any], T]) -> T | None:
        """Returns None if Docker answers 404."""
        try:
            answer = await self._in_turn(request)
            found = None if answer is None else read(answer)
        except Exception as error:  # the answer may have any shape
            self._api_version = "auto"
            socket = self._paths.docker_socket
            raise self.health.failed(f"cannot ask Docker at {socket}: {_reason(error)}") from error
        self.health.up()
        return found

    async def _in_turn(self, request: Callable[[Any], Awaitable[Any]]) -> Any:
        """The wait for a slot counts against the timeout only while Docker answers nobody."""
        from aiodocker import DockerError

        asked_at = time.monotonic()
        async with self._slots, self._client() as client:
            try:
                async with asyncio.timeout(
                    max(asked_at, self._answered_at) + self._seconds() - time.monotonic()
                ):
                    answer = await request(client)
            except DockerError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                answer = None
            self._answered_at, self._api_version = time.monotonic(), client.api_version
        return answer

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[Any]:
        """Each has a connection of its own, since dockerd can hang on one request and answer the rest."""
        import aiodocker

        from reconciler.base import http

        async with http.session(self._paths.docker_socket, LIMIT) as session:
            yield aiodocker.Docker(
                "unix://localhost", session.connector, session, api_version=self._api_version
            )


def _reason(error: BaseException) -> str:
    """aiodocker wraps a failure to connect in an error of its own, with a made-up status."""
    while not isinstance(error, TimeoutError) and (cause := error.__cause__ or error.__context__):
        error = cause
    return reason(error)[:200]


def _cdi_from(info: Mapping[str, Any]) -> DockerCdi:
    devices = (str(each["ID"]) for each in info.get("DiscoveredDevices") or ())
    return DockerCdi(tuple(map(str, info.get("CDISpecDirs") or ())), tuple(devices))


def _versions_from(answer: Mapping[str, Any]) -> dict[str, str]:
    return {str(part["Name"]): str(part["Version"]) for part in answer.get("Components") or ()}
