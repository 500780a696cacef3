"""The first release's `Host` and `Engine`, whose methods read the sources in the caller's thread."""

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress

from reconciler.base.errors import GoneError, UnreadableError
from reconciler.base.files import WatchedFile
from reconciler.base.health import Health
from reconciler.cgroup.filter import DeviceFilter
from reconciler.config import Config
from reconciler.core.inventory import Inventory
from reconciler.reconcile import engine as current
from reconciler.reconcile import enquiries, evidence
from reconciler.reconcile.tracked import Tracked
from reconciler.released import containers
from reconciler.sources import host
from reconciler.sources.checkpoint import Allocations
from reconciler.sources.nvidia import procfs


def read_inventory(proc: str, previous: Inventory) -> Inventory:
    registered = procfs.read_registered(proc)
    gpus = [procfs.read_gpu(proc, address) for address in procfs.read_addresses(proc)]
    return procfs.inventory_of(registered, gpus, procfs.read_mig_minors(proc), previous)


class Host(host.Host):
    @property
    def config(self) -> Config:
        return super().config

    @config.setter
    def config(self, config: Config) -> None:
        self.configure(host.Settings.of(config))

    @property
    def inventory(self) -> Inventory:
        return super().inventory

    @inventory.setter
    def inventory(self, inventory: Inventory) -> None:
        self.driver.inventory = inventory
        self._publish()

    @property
    def checkpoint(self) -> WatchedFile[Allocations]:
        return self.files.checkpoint

    @property
    def isolation(self) -> WatchedFile[frozenset[str]]:
        return self.files.isolation

    @property
    def trouble(self) -> dict[str, str]:
        return {source: health.reason for source, health in self.health.items() if health.is_used}

    def note(self, source: str, error: object = "") -> None:
        self.health.setdefault(source, Health(source)).report(str(error))

    def refresh_files(self, *, force: bool = False) -> bool:
        started = time.monotonic()
        changed = {
            "checkpoint": self.checkpoint.refresh(force=force),
            "isolation": self.isolation.refresh(force=force),
        }
        self.files.take(changed, started)
        self._publish()
        return any(changed.values())


class Engine(current.Engine):
    host: Host
    registry: containers.Registry

    def __init__(self, config: Config, *, records_dry_runs: bool = False) -> None:
        super().__init__(
            config, records_dry_runs=records_dry_runs, registry=containers.Registry(Host(config))
        )
        self.on_goal: Callable[[Tracked], None] = lambda tracked: None

    def adopt(self, tracked: Tracked) -> None:
        self.store_description(tracked, self.registry.try_read_description(tracked))
        if tracked not in self.registry or not tracked.state.description:
            return
        self.majors_moved()
        if "pod" in tracked.site.cgroup:
            self.refresh_files()
        with suppress(GoneError, UnreadableError, OSError), self.filters.of(tracked) as device_filter:
            result = tracked.state.result
            seen = evidence.with_record(result.seen, device_filter.ledger.read())
            seen = evidence.with_rules(seen, self.inputs(tracked), device_filter)
            containers.keep(tracked, result._replace(seen=seen))
        self.expect(tracked)

    def revisit(self, tracked: Tracked) -> None:
        if self.has_ended(tracked):
            self.adopt(tracked)
        elif tracked.state.entitlement.doubt:
            self.expect(tracked)

    def expect(self, tracked: Tracked) -> None:
        if tracked.state.description:
            before = tracked.state.result.expectation
            containers.update(tracked, self.host)
            if not tracked.state.status or before != tracked.state.result.expectation:
                self.on_goal(tracked)

    def expect_all(self) -> None:
        for tracked in self.registry:
            self.expect(tracked)

    def refresh_files(self, *, force: bool = False) -> None:
        if self.host.refresh_files(force=force):
            self.expect_all()

    async def refresh_sources(self) -> None:
        if await self.host.refresh_driver():
            self.expect_all()
        self.refresh_files()

    def hold_filter(self, tracked: Tracked) -> DeviceFilter | None:
        return self.filters.hold(tracked)

    def filter_of(self, tracked: Tracked) -> AbstractContextManager[DeviceFilter]:
        return self.filters.of(tracked)

    def is_current(self, tracked: Tracked) -> bool:
        if self.has_ended(tracked):
            self.adopt(tracked)
            return False
        return not self.majors_moved()

    def majors_moved(self) -> bool:
        if moved := self.host.refresh_majors():
            self.expect_all()
        return moved


async def ask_docker(engine: Engine, containers: Iterable[Tracked]) -> None:
    await enquiries.inspect_all(engine, asked := list(containers))
    for tracked in asked:
        engine.expect(tracked)


async def ask_nvml(engine: Engine) -> None:
    for tracked in await enquiries.survey_gpus(engine):
        engine.expect(tracked)
