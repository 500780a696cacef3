"""Tells runc from crun, finds runc's running commands, and knows what each version does on an update."""

import asyncio
import glob
import os
import re
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial

from reconciler.base import children, clock
from reconciler.base.errors import UnreadableError
from reconciler.config import Paths
from reconciler.core.container import Process
from reconciler.sources import process
from reconciler.sources.bundle import Bundle
from reconciler.sources.docker import Docker

_NAME = re.compile(r"runc([-_.].*)?|.*-runc")
# Where engines have the runtime keep its state. containerd and Docker use these for crun too.
_STATE_ROOTS = ("/run/containerd/runc/{}", "/run/docker/runtime-runc/{}", "/run/runc")
_STATE_FILES = {"runc": "state.json", "crun": "status"}

VERSION_LIFE = 300.0
VERSION_RETRY = 2.0

_VERSION = re.compile(r"[0-9]+\.[0-9]+\.?[0-9]*[\w~+.-]*", re.ASCII)


def oci_runtime(paths: Paths, bundle: Bundle, container_id: str) -> str:
    """Its state file also shows the runtime behind a wrapper such as NVIDIA's. Empty if we cannot tell."""
    namespace = os.path.basename(os.path.dirname(bundle.directory))
    for root in _STATE_ROOTS:
        for runtime, name in _STATE_FILES.items():
            if os.access(paths.on_host(f"{root.format(namespace)}/{container_id}/{name}"), os.F_OK):
                return runtime
    is_named = "crun" in os.path.basename(bundle.runtime_binary())
    return "crun" if is_named or os.access(paths.on_host(f"/run/crun/{container_id}"), os.F_OK) else ""


def is_runc_in_use(paths: Paths) -> bool:
    """Whether it has started any container, even where it is out of our reach, as it is from a pod."""
    files = (f"{root.format('*')}/*/{_STATE_FILES['runc']}" for root in _STATE_ROOTS)
    return any(glob.glob(glob.escape(paths.on_host("")) + each) for each in files)


def running_runcs(proc: str) -> Iterator[Process]:
    for pid in map(int, filter(str.isdecimal, os.listdir(proc))):
        with suppress(OSError):
            found = process.read(proc, pid)
            if found and _NAME.fullmatch(found.name) and not found.is_zombie and _is_on_the_host(proc, pid):
                yield found


def runc_update_of(proc: str, container_id: str) -> Process | None:
    """A tenant could make a read of its own arguments block, so we read only those of the host's runc."""
    for runc in running_runcs(proc):
        with suppress(OSError), open(f"{proc}/{runc.pid}/cmdline", "rb") as file:
            if {b"update", os.fsencode(container_id)} <= set(file.read().split(b"\0")):
                return runc
    return None


def runc_start_times(proc: str) -> Iterator[float]:
    """The Unix time at which each began."""
    booted_at = clock.booted_at()
    return (booted_at + found.started_at for found in running_runcs(proc))


def _is_on_the_host(proc: str, pid: int) -> bool:
    """A process in a container can give itself any name."""
    return os.readlink(f"{proc}/{pid}/ns/pid") == os.readlink(f"{proc}/self/ns/pid")


async def version_of(binary: str, seconds: float) -> str | None:
    with suppress(UnreadableError):
        return await ask_version(binary, seconds)
    return None


async def ask_version(binary: str, seconds: float) -> str | None:
    """None if it is not installed. Raises UnreadableError if it hangs, fails or prints no version."""
    try:
        printed = await children.output([binary, "--version"], seconds)
    except UnreadableError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise UnreadableError(f"`{binary} --version` failed: {error}") from error
    return version_in(printed.decode(errors="replace"), f"`{binary} --version`")


def version_in(text: str, source: str) -> str:
    """A runc that was built without a version gives only the OCI spec's. Raises UnreadableError."""
    if not (match := _VERSION.search(text.partition("\n")[0].partition("spec:")[0])):
        raise UnreadableError(f"{source} printed no version")
    return match[0]


class RuntimeVersions:
    """Remembers each version for a while, so that the program is not run again for every container.

    Each method returns None if the program is not installed, and raises UnreadableError.
    """

    def __init__(self, paths: Paths, docker: Docker, seconds: Callable[[], float]) -> None:
        self._paths = paths
        self._docker = docker
        self._seconds = seconds
        self._answers: dict[Hashable, asyncio.Future[str | None]] = {}

    async def runc(self, binary: str, *, is_dockers: bool) -> str | None:
        """`binary` is what the container's bundle names, if anything."""
        return await self._remembered((binary, is_dockers), partial(self._ask_runc, binary, is_dockers))

    async def podman(self) -> str | None:
        return await self._remembered("podman", partial(ask_version, "podman", self._seconds()))

    async def _ask_runc(self, binary: str, is_dockers: bool) -> str | None:
        paths = self._paths
        named = paths.runc or (paths.on_host(binary) if binary.startswith("/") and "runc" in binary else None)
        if is_dockers and not named and self._docker.health.is_up:
            parts = {}
            with suppress(UnreadableError):
                parts = await self._docker.versions()
            if found := parts.get("runc") or parts.get("nvidia"):
                return version_in(found, "Docker's runc")
        return await ask_version(named or "runc", self._seconds())

    async def _remembered(self, key: Hashable, ask: Callable[[], Awaitable[str | None]]) -> str | None:
        if key not in self._answers:
            self._answers[key] = asyncio.ensure_future(ask())
            self._answers[key].add_done_callback(partial(self._expire, key))
        return await asyncio.shield(self._answers[key])

    def _expire(self, key: Hashable, answer: asyncio.Future[str | None]) -> None:
        life = VERSION_RETRY if answer.cancelled() or answer.exception() else VERSION_LIFE
        answer.get_loop().call_later(life, self._answers.pop, key)

    def close(self) -> None:
        for answer in self._answers.values():
            answer.cancel()


def runc_rewrites_on_update(version: str) -> bool:
    """Whether `runc update` rewrites the device rules, as every release before 1.0.0 does.

    From 1.0.0 it sets SkipDevices (update.go).
    """
    return bool(re.match(r"0\.|1\.0\.0[-~.]?rc", version))


def runc_needs_links(version: str) -> bool:
    """Whether it leaves a device out of the systemd unit if /dev/char has no link to it."""
    return bool(re.match(r"1\.1\.[3-6](?![0-9])", version))
