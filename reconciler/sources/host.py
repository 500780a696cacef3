"""What is true of the whole node, and how each source of it is doing."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from reconciler.base.errors import UnreadableError
from reconciler.base.files import WatchedFile
from reconciler.cgroup import hierarchy
from reconciler.config import Config
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Gpu, Inventory
from reconciler.sources import checkpoint, versions
from reconciler.sources.docker import Docker
from reconciler.sources.nvidia import hostnodes, isolation, procfs

RUNC_VERSION_LIFE = 300.0

log = logging.getLogger(__name__)


class Host:
    def __init__(self, config: Config) -> None:
        paths = config.paths
        self.config = config
        self.hierarchies = hierarchy.detect(paths.cgroup)
        self.inventory = Inventory()
        self.checkpoint = WatchedFile(paths.checkpoint, checkpoint.LIMIT, checkpoint.parse)
        self.isolation = WatchedFile(paths.unhealthy_devices, isolation.LIMIT, isolation.parse)
        self.docker = Docker(paths.docker_socket, config.source_timeout)
        self.trouble: dict[str, str] = {"cgroups": ""}  # by source; empty while it is up
        self._stale_nodes: list[Finding] = []
        self._reading: asyncio.Future[Inventory] | None = None
        self._runc: dict[tuple[str, bool], tuple[float, asyncio.Future[str | None]]] = {}

    def note(self, source: str, error: object = "") -> None:
        """Records a source as up, or as down for that reason."""
        before, self.trouble[source] = self.trouble.get(source), str(error)
        if error and not before:
            log.warning("source %s is down: %s", source, error, extra={"source": source})
        elif before and not error:
            log.info("source %s is up again", source, extra={"source": source})

    async def refresh_driver(self) -> bool:
        """Returns whether the inventory changed. The last good one outlives an unreadable one."""
        paths = self.config.paths
        if not self._reading or self._reading.done():
            self._reading = _in_thread(partial(procfs.read_inventory, paths.proc, self.inventory))
        try:
            # On Python 3.11 `wait_for` swallows a cancellation that comes with the result.
            async with asyncio.timeout(self.config.source_timeout):
                inventory = await asyncio.shield(self._reading)
        except (UnreadableError, TimeoutError) as error:
            self.note("driver", str(error) or "the driver's procfs files give no answer")
            return self.refresh_majors()
        self.note("driver", "; ".join(map(str, inventory.unreadable)))
        changed = inventory != self.inventory
        if changed:
            self.inventory = inventory
        self._stale_nodes = list(hostnodes.stale(paths, self.inventory))
        return changed

    def refresh_majors(self) -> bool:
        """Returns whether a major moved. Called before each write, so that an old number is never granted."""
        try:
            registered = procfs.read_registered(self.config.paths.proc)
        except UnreadableError:
            return False
        if registered == self.inventory.registered:
            return False
        self.inventory = replace(self.inventory, registered=registered)
        return True

    def refresh_files(self, *, force: bool = False) -> bool:
        """Returns whether the checkpoint or the isolation list changed."""
        changed = [file.refresh(force=force) for file in (self.checkpoint, self.isolation)]
        if self.checkpoint.present:
            self.note("checkpoint", self.checkpoint.error)
        elif "checkpoint" in self.trouble:
            self.note("checkpoint", f"{self.checkpoint.path} was removed")
        if self.isolation.present:
            self.note("isolation", self.isolation.error)
        else:
            self.isolation.value = None
            self.trouble.pop("isolation", None)
        return any(changed)

    @property
    def has_docker(self) -> bool:
        paths = self.config.paths
        return os.path.exists(paths.docker_socket) or os.path.isdir(paths.on_host("/run/docker/netns"))

    @property
    def docker_runs(self) -> bool:
        """Told without connecting. A socket elsewhere was named on purpose, so it counts."""
        paths = self.config.paths
        is_default = paths.docker_socket == paths.on_host("/run/docker.sock")
        return os.path.exists(paths.on_host("/run/docker.pid") if is_default else paths.docker_socket)

    @property
    def isolated(self) -> tuple[Gpu, ...]:
        return isolation.isolated(self.isolation.value, self.inventory) if self.isolation.value else ()

    async def runc_version(self, binary: str = "", *, docker: bool = False) -> str | None:
        """`binary` is what the container's bundle names, if anything."""
        key, now = (binary, docker), time.monotonic()
        if key not in self._runc or now - self._runc[key][0] > RUNC_VERSION_LIFE:
            self._runc[key] = now, asyncio.ensure_future(self._ask_runc(binary, docker))
        return await asyncio.shield(self._runc[key][1])

    async def _ask_runc(self, binary: str, docker: bool) -> str | None:
        paths = self.config.paths
        named = paths.runc or (paths.on_host(binary) if binary.startswith("/") and "runc" in binary else None)
        if docker and not named and not self.trouble.get("docker", "never asked"):
            try:
                parts = await self.docker.versions()
                if found := parts.get("runc") or parts.get("nvidia"):
                    return found
            except UnreadableError:
                pass
        return await versions.of(named or "runc", self.config.source_timeout)

    def findings(self) -> Iterator[Finding]:
        for source, error in sorted(self.trouble.items()):
            if error:
                yield Code.SOURCE_DOWN(f"{source}: {error}")
        if not self.inventory.loaded and not self.trouble.get("driver"):
            yield Code.NO_DRIVER("no NVIDIA driver is loaded")
        if "checkpoint" not in self.trouble:
            yield Code.NO_KUBELET("there is no kubelet checkpoint")
        if not self.has_docker:
            yield Code.NO_DOCKER("there is no Docker socket")
        if self.config.grant == "major":
            yield Code.WIDE_GRANT('grant = "major" opens every GPU to each repaired container')
        for gpu in self.isolated:
            yield Code.GPU_ISOLATED(f"/dev/nvidia{gpu.minor} at {gpu.address} is isolated: new pods avoid it")
        yield from self._stale_nodes

    async def close(self) -> None:
        await self.docker.close()


def _in_thread(read: Callable[[], Inventory]) -> asyncio.Future[Inventory]:
    """Unlike an executor's thread, this one cannot keep the process from exiting while the driver hangs."""
    future: Future[Inventory] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(read())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)
