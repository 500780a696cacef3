"""Combines the data sources that describe the whole node."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from reconciler.base.errors import UnreadableError
from reconciler.base.health import Health
from reconciler.cgroup import hierarchy
from reconciler.config import Config
from reconciler.core.devices import Driver
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Gpu, Inventory
from reconciler.core.patterns import Patterns
from reconciler.sources import versions
from reconciler.sources.docker import Docker
from reconciler.sources.nodefiles import NodeFiles
from reconciler.sources.nvidia import isolation
from reconciler.sources.nvidia.driver import DriverSource

SOURCES = (
    "cgroups",
    "checkpoint",
    "docker",
    "driver",
    "history",
    "inotify",
    "isolation",
    "kubernetes",
    "nvml",
    "systemd",
    "uevents",
)
# While one of these is down, what a container should have may be in doubt.
_DECIDING = ("checkpoint", "docker", "driver", "isolation")
_WITHOUT_NVML = (
    "MIG UUIDs and GPU indices cannot be looked up. A pod still gets back the GPUs that it was given. If it "
    "was given more than the kubelet allocated, its state is unknown and it is not repaired."
)
_HINTS = {
    "history": "Repairs are not affected. Check the disk and the permissions of paths.history.",
    "kubernetes": "Repairs are not affected, and Events wait for up to an hour. See docs/kubernetes.md.",
    "nvml": f"Check `nvidia-smi` on the host. Meanwhile {_WITHOUT_NVML}",
}


class Settings(NamedTuple):
    """A config with its patterns prepared. That can be slow, so the daemon does it in a thread."""

    config: Config
    excludes: Patterns

    @classmethod
    def of(cls, config: Config) -> "Settings":
        return cls(config, Patterns(config.exclude))


@dataclass(frozen=True, slots=True, eq=False)
class NodeFacts:
    """The node-wide inputs to every decision. A change creates a new object, so they compare by identity."""

    config: Config
    excludes: Patterns
    inventory: Inventory
    isolated: tuple[Gpu, ...]
    has_isolation_list: bool
    down: Mapping[str, str]  # by source, with the reason
    standing_by_for: str  # the daemon that repairs the node in our place, if any
    driver_load: object  # NVML's answers hold while this stays the same


class Host:
    def __init__(self, config: Config) -> None:
        self.on_change: Callable[[], None] = lambda: None  # some container's evidence may have changed
        self.hierarchies = hierarchy.detect(config.paths.cgroup)
        self.health = {source: Health(source, self._publish) for source in SOURCES}
        self.driver = DriverSource(config.paths, self.health["driver"])
        self.files = NodeFiles(config.paths, self.health)
        self.docker = Docker(config.paths.docker_socket, config.source_timeout, self.health["docker"])
        self._settings = Settings.of(config)
        self._config = config
        self.standing_by_for = ""
        self.is_nvml_forbidden = False  # NVML is needed, but this pod may not open GPUs
        self._runc = versions.RuncVersions()
        self._published: tuple[object, ...] = ()
        self.facts: NodeFacts
        self.health["cgroups"].up()

    @property
    def config(self) -> Config:
        """The effective config, which has `dry_run` set during standby."""
        return self._config

    @property
    def own_config(self) -> Config:
        return self._settings.config

    @property
    def inventory(self) -> Inventory:
        return self.driver.inventory

    @property
    def isolated(self) -> tuple[Gpu, ...]:
        return self.facts.isolated

    def configure(self, settings: Settings) -> None:
        """Applies a new config, which must have the same paths."""
        self._settings = settings
        self.docker.seconds = settings.config.source_timeout
        self.stand_by_for(self.standing_by_for)

    def stand_by_for(self, other: str) -> None:
        """An empty name ends the standby."""
        self.standing_by_for = other
        self._config = self.own_config.model_copy(update={"dry_run": True}) if other else self.own_config
        self._publish()

    def _publish(self) -> None:
        inventory, listed = self.inventory, self.files.isolation.value
        down = {source: self.health[source].reason for source in _DECIDING if self.health[source].is_down}
        current = self._settings, self.standing_by_for, inventory, listed, down
        if self._published == current:
            return
        self._published = current
        self.facts = NodeFacts(
            config=self.config,
            excludes=self._settings.excludes,
            inventory=inventory,
            isolated=isolation.isolated(listed, inventory) if listed else (),
            has_isolation_list=listed is not None,
            down=down,
            standing_by_for=self.standing_by_for,
            driver_load=(
                [(gpu.address, gpu.minor) for gpu in inventory.gpus],
                inventory.majors.get(Driver.CAPS),
            ),
        )
        self.on_change()

    async def refresh_driver(self) -> bool:
        """Returns whether the inventory changed."""
        before = self.inventory
        await self.driver.refresh(self.config.source_timeout)
        self._publish()
        await self.driver.check_nodes(self.config.source_timeout)
        return self.inventory is not before

    def refresh_majors(self) -> bool:
        """Returns whether a major moved."""
        before = self.inventory
        self.driver.refresh_majors()
        self._publish()
        return self.inventory is not before

    async def read_files(self, *, force: bool = False) -> None:
        """The checkpoint and the isolation list. Without `force`, only a file that has changed is parsed."""
        allocations = self.files.checkpoint.value
        await self.files.refresh(self.config.source_timeout, force=force)
        self._publish()
        if self.files.checkpoint.value is not allocations:
            self.on_change()

    @property
    def has_docker(self) -> bool:
        paths = self.config.paths
        return os.path.exists(paths.docker_socket) or os.path.isdir(paths.on_host("/run/docker/netns"))

    @property
    def docker_runs(self) -> bool:
        """Whether Docker runs, judged without connecting to it. A custom socket counts if it exists."""
        paths = self.config.paths
        is_default = paths.docker_socket == paths.on_host("/run/docker.sock")
        return os.path.exists(paths.on_host("/run/docker.pid") if is_default else paths.docker_socket)

    async def runc_version(self, binary: str = "", *, docker: bool = False) -> str | None:
        """Like `ask_runc_version`, but returns None on any failure."""
        with suppress(UnreadableError):
            return await self.ask_runc_version(binary, docker=docker)
        return None

    async def ask_runc_version(self, binary: str, *, docker: bool) -> str | None:
        """`binary` is what the container's bundle names, if anything. Raises UnreadableError."""
        return await self._runc.get((binary, docker), partial(self._ask_runc, binary, docker))

    async def ask_podman_version(self) -> str | None:
        """Raises UnreadableError."""
        return await self._runc.get("podman", partial(versions.ask, "podman", self.config.source_timeout))

    async def _ask_runc(self, binary: str, docker: bool) -> str | None:
        paths = self.config.paths
        named = paths.runc or (paths.on_host(binary) if binary.startswith("/") and "runc" in binary else None)
        if docker and not named and self.docker.health.is_up:
            parts = {}
            with suppress(UnreadableError):
                parts = await self.docker.versions()
            if found := parts.get("runc") or parts.get("nvidia"):
                return versions.version_in(found, "Docker's runc")
        return await versions.ask(named or "runc", self.config.source_timeout)

    def findings(self) -> Iterator[Finding]:
        for health in self.health.values():
            if health.is_down:
                yield Code.SOURCE_DOWN(f"{health.source}: {health.reason}", _HINTS.get(health.source, ""))
        if self.standing_by_for:
            yield Code.STANDBY(f"{self.standing_by_for} repairs this node, so this daemon is on standby")
        if self.is_nvml_forbidden:
            yield Code.NO_NVML(
                f"the reconciler's pod may not open GPUs, so it cannot use NVML. {_WITHOUT_NVML}"
            )
        if not self.inventory.loaded and not self.driver.health.is_down:
            yield Code.NO_DRIVER("no NVIDIA driver is loaded")
        if not self.health["checkpoint"].is_used:
            yield Code.NO_KUBELET("there is no kubelet checkpoint")
        if not self.has_docker:
            yield Code.NO_DOCKER("there is no Docker socket")
        if self.config.grant == "major":
            yield Code.WIDE_GRANT('grant = "major" opens every GPU to each repaired container')
        for gpu in self.isolated:
            yield Code.GPU_ISOLATED(f"/dev/nvidia{gpu.minor} at {gpu.address} is isolated: new pods avoid it")
        yield from self.driver.stale_nodes

    async def close(self) -> None:
        self._runc.close()
