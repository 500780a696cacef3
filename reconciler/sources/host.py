"""Holds the sources that describe the whole node, and publishes what they say as one value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from reconciler.base.health import Health
from reconciler.cgroup.directory import detect_hierarchies
from reconciler.config import Config, Patterns, Settings
from reconciler.core.devices import Driver
from reconciler.core.inventory import Gpu, Inventory
from reconciler.sources.docker import Docker
from reconciler.sources.driver import DriverSource
from reconciler.sources.nodefiles import NodeFiles, isolated_gpus
from reconciler.sources.platforms import detect_platform
from reconciler.sources.runtimes import RuntimeVersions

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
    def __init__(self, config: Config, on_change: Callable[[], None]) -> None:
        """`on_change` is called when some container's evidence may have changed."""
        self._on_change = on_change
        self.hierarchies = detect_hierarchies(config.paths.cgroup)
        self.platform = detect_platform(config.paths)
        self.health = {source: Health(source, self._publish) for source in SOURCES}
        self.driver = DriverSource(config.paths, self.health["driver"])
        self.files = NodeFiles(config.paths, self.health)
        self.docker = Docker(config.paths, self.health["docker"], self.timeout)
        self.runtimes = RuntimeVersions(config.paths, self.docker, self.timeout)
        self._settings = Settings.of(config)
        self._config = config
        self.standing_by_for = ""
        self.is_nvml_forbidden = False  # NVML is needed, but this pod may not open GPUs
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

    def timeout(self) -> float:
        """How many seconds a source may take to answer, under the current config."""
        return self._config.source_timeout

    def configure(self, settings: Settings) -> None:
        """Applies a new config, which must have the same paths."""
        self._settings = settings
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
            isolated=isolated_gpus(listed, inventory) if listed else (),
            has_isolation_list=listed is not None,
            down=down,
            standing_by_for=self.standing_by_for,
            driver_load=(
                [(gpu.address, gpu.minor) for gpu in inventory.gpus],
                inventory.majors.get(Driver.CAPS),
            ),
        )
        self._on_change()

    async def refresh_driver(self) -> None:
        await self.driver.refresh(self.config.source_timeout)
        self._publish()
        await self.driver.check_nodes(self.config.source_timeout)

    def refresh_majors(self) -> None:
        self.driver.refresh_majors()
        self._publish()

    async def read_files(self, *, force: bool = False) -> None:
        """The checkpoint and the isolation list. Without `force`, only a file that has changed is parsed."""
        allocations = self.files.checkpoint.value
        await self.files.refresh(self.config.source_timeout, force=force)
        self._publish()
        if self.files.checkpoint.value is not allocations:
            self._on_change()
