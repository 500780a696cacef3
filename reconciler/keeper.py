"""The daemon's work on one node: the sweep, and a task for each slow source.

No task here repairs anything. Each learns something, and asks the scheduler for a look.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from reconciler.config import Config
from reconciler.engine import Engine, Outcome
from reconciler.errors import UnreadableError, reason
from reconciler.output.journal import Journal
from reconciler.prevent import Preventer
from reconciler.tracked import Tracked
from reconciler.watch import uevents
from reconciler.watch.files import FileWatcher
from reconciler.watch.scheduler import SLICE, Scheduler

BLIND_INTERVAL = 1.0  # between sweeps while inotify is down
SWEEP_GAP = 0.1  # between sweeps that events ask for
THOROUGH = 5  # every so many sweeps also look at containers without GPUs, and at every unit
RETRY = 2.0  # before a source that is down is asked again
MAJORS_POLL = 5.0
NVML_RETRY = (5.0, 600.0)
UNIT_DELAY = 0.1  # lets a reload finish before we call systemd


class Keeper:
    def __init__(self, config: Config, counts: Counter[str], on_repair: Callable[[float], None]) -> None:
        self.engine = Engine(config)
        self.host = self.engine.host
        self.swept_at = 0.0  # Unix time
        self.alive_at = time.monotonic()
        self.ready = asyncio.Event()
        self._counts = counts
        self._on_repair = on_repair
        self._journal = Journal()
        self._scheduler = Scheduler(self.engine, counts, self._after_look)
        self._preventer = Preventer(self.engine, counts)
        self._files: FileWatcher | None = None
        self._sweep_due = asyncio.Event()
        self._docker_due = asyncio.Event()
        self._nvml_due = asyncio.Event()
        self._units_due = asyncio.Event()
        self._for_docker: set[Tracked] = set()
        self._for_systemd: set[Tracked] = set()
        self._scheduler.on_blind = self._sweep_due.set
        self._preventer.is_quiet = self._scheduler.is_quiet
        self.engine.registry.on_drop = self._forget

    def reconfigure(self, config: Config) -> None:
        """For a config with the same paths, which keeps what was learnt."""
        self.host.config = config
        for tracked in self.engine.registry:
            tracked.risk_is_stale = True
        self.engine.expect_all()
        self._sweep_due.set()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                await self._sweep(0)
                await self._ask_docker()
                await self.engine.ask_nvml()
                async for tracked in _gently(self.engine.registry):
                    if not tracked.status:
                        self._scheduler.look(tracked)
                await self._ask_systemd()
                for job in (
                    self._sweeps,
                    self._docker,
                    self._docker_events,
                    self._nvml,
                    self._units,
                    self._uevents,
                    self._majors,
                ):
                    tasks.create_task(job())
                await asyncio.sleep(0)  # so that their imports are done before we call ourselves ready
                self.ready.set()
        finally:
            self._scheduler.close()
            self._preventer.systemd.close()
            if self._files:
                asyncio.get_running_loop().remove_reader(self._files.fileno())
                self._files.close()
            await self.engine.close()

    def _after_look(self, tracked: Tracked, outcome: Outcome) -> None:
        self._counts["drifts"] += outcome.lost
        if outcome.tried and tracked.status:
            self._counts["repairs failed" if tracked.status.missing else "repairs"] += 1
            self._on_repair(outcome.seconds)
        if self._journal.record(tracked, outcome) and tracked.entitlement.doubt:
            self._sweep_due.set()  # the driver may have changed unannounced
        if self.engine.is_curious(tracked) and "docker" not in tracked.asked:
            self._for_docker.add(tracked)
            self._docker_due.set()
        if tracked.awaits == "nvml":
            self._nvml_due.set()
        if tracked.risk_is_stale and tracked.status:
            self._for_systemd.add(tracked)
            self._units_due.set()

    def _forget(self, tracked: Tracked) -> None:
        self._scheduler.forget(tracked)
        self._journal.forget(tracked)
        self._for_docker.discard(tracked)
        self._for_systemd.discard(tracked)

    async def _sweeps(self) -> NoReturn:
        number = 0
        while True:
            await asyncio.sleep(SWEEP_GAP)
            interval = self.host.config.sweep_interval
            if self.host.trouble.get("inotify") or self.host.trouble.get("driver"):
                interval = min(interval, BLIND_INTERVAL)
            await _wait(self._sweep_due, interval - SWEEP_GAP)
            number += 1
            await self._sweep(number)

    async def _sweep(self, number: int) -> None:
        engine, host = self.engine, self.host
        self._watch_files()
        driver_changed = await host.refresh_driver()
        if host.refresh_files() or driver_changed:
            engine.expect_all()
        self._scheduler.start_scan()
        found = [tracked async for tracked in _gently(engine.registry.scan())]
        # All are described before any is repaired, so that a shared cgroup is known as such.
        async for tracked in _gently(found):
            if tracked in engine.registry and not tracked.description and not number:
                engine.adopt(tracked)
        async for tracked in _gently(engine.registry):
            if tracked.description and not (tracked.is_reported or tracked.filter) and number % THOROUGH:
                continue
            if tracked.status and tracked.status.restored and number:
                tracked.status = replace(tracked.status, restored=())
            tracked.risk_is_stale |= tracked.is_guarded and number % THOROUGH == 0
            engine.revisit(tracked)
            self._scheduler.look(tracked)
        self._scheduler.finish_scan()
        self._journal.record_node(host.findings())
        self.swept_at, self.alive_at = time.time(), time.monotonic()

    def _watch_files(self) -> None:
        if self._files:
            self._files.arm()
            return
        with suppress(OSError):  # the scheduler reports inotify
            self._files = FileWatcher([self.host.checkpoint.path, self.host.isolation.path])
            asyncio.get_running_loop().add_reader(self._files.fileno(), self._on_files)

    def _on_files(self) -> None:
        if self._files and self._files.read() and self.host.refresh_files(force=True):
            self.engine.expect_all()

    async def _ask_docker(self) -> None:
        asking, self._for_docker = self._for_docker, set()
        await self.engine.ask_docker(asking)

    async def _docker(self) -> NoReturn:
        while True:
            is_down = self.host.trouble.get("docker")
            was_asked = await _wait(self._docker_due, RETRY if is_down else self.host.config.sweep_interval)
            # A hung dockerd keeps its event stream open, so only a question shows it.
            if not was_asked and self._wants_docker:
                await self._docker_answers()
            await self._ask_docker()

    async def _docker_events(self) -> NoReturn:
        host = self.host
        while True:
            if self._wants_docker and await self._docker_answers():
                async for container_id in host.docker.events():
                    self._on_docker_event(container_id)
                host.note("docker", "its event stream ended")
                self._docker_due.set()
            await asyncio.sleep(RETRY)

    @property
    def _wants_docker(self) -> bool:
        """A needless connection would start a socket-activated dockerd that was stopped on purpose."""
        if self.host.docker_runs or self.host.trouble.get("docker") == "":
            return True
        return "docker" in self.host.trouble and any(map(self.engine.is_curious, self.engine.registry))

    async def _docker_answers(self) -> bool:
        try:
            await self.host.docker.ping()
        except UnreadableError as error:
            self.host.note("docker", error)
            return False
        self.host.note("docker")
        self._for_docker.update(filter(self.engine.is_curious, self.engine.registry))
        if self._for_docker:
            self._docker_due.set()
        return True

    def _on_docker_event(self, container_id: str) -> None:
        for tracked in self.engine.registry.with_id(container_id):
            self._scheduler.request(tracked)
            if tracked.docker:
                self._for_docker.add(tracked)  # it may have a new name
                self._docker_due.set()

    async def _nvml(self) -> NoReturn:
        delay = NVML_RETRY[0]
        while True:
            wanted = any(tracked.entitlement.wants_nvml for tracked in self.engine.registry)
            if not wanted and self.host.trouble.get("nvml"):
                del self.host.trouble["nvml"]
            is_new = await _wait(self._nvml_due, delay if wanted else None)
            delay = NVML_RETRY[0] if is_new else min(2 * delay, NVML_RETRY[1])
            await self.engine.ask_nvml()

    async def _ask_systemd(self) -> None:
        asking, self._for_systemd = self._for_systemd, set()
        for tracked in await self._preventer.protect(asking):
            self._scheduler.request(tracked)
        for tracked in asking:
            if tracked in self.engine.registry:
                self._journal.record(tracked, Outcome())
                if tracked.risk_is_stale:
                    self._for_systemd.add(tracked)
                    self._units_due.set()

    async def _units(self) -> NoReturn:
        while True:
            is_down = bool(self.host.trouble.get("systemd"))
            if is_down:
                await asyncio.sleep(RETRY)
            was_asked = not is_down and await _wait(self._units_due, self.host.config.sweep_interval)
            if not was_asked and "systemd" in self.host.trouble:
                await self._preventer.check_bus()
            # A container that has just started is protected at once.
            if not any(tracked.is_guarded and tracked.risk.at_risk is None for tracked in self._for_systemd):
                await asyncio.sleep(UNIT_DELAY)
            await self._ask_systemd()
            await asyncio.sleep(UNIT_DELAY / 10)

    async def _uevents(self) -> NoReturn:
        while True:
            try:
                async for _ in uevents.driver_changes(lambda: self.host.note("uevents")):
                    self._on_driver_change()
            except OSError as error:
                self.host.note("uevents", reason(error))
            await asyncio.sleep(self.host.config.sweep_interval)

    async def _majors(self) -> NoReturn:
        """Uevents do not reach every network namespace, and an old major may soon be another driver's."""
        while True:
            known = self.host.inventory.registered
            await asyncio.sleep(MAJORS_POLL)
            self.engine.majors_moved()
            if self.host.inventory.registered != known:
                self._on_driver_change()

    def _on_driver_change(self) -> None:
        self.engine.majors_moved()
        self._sweep_due.set()
        # The GPUs appear in procfs only after the module has announced itself.
        asyncio.get_running_loop().call_later(RETRY, self._sweep_due.set)


async def _wait(event: asyncio.Event, seconds: float | None) -> bool:
    """Returns whether the event was set in time, and clears it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    was_set = event.is_set()
    event.clear()
    return was_set


async def _gently(containers: Iterable[Tracked]) -> AsyncIterator[Tracked]:
    """Gives way to repairs between items."""
    deadline = time.monotonic() + SLICE
    for tracked in containers:
        yield tracked
        if time.monotonic() > deadline:
            await asyncio.sleep(0)
            deadline = time.monotonic() + SLICE
