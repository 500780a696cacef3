"""The daemon's work on one node: the sweep, and the wiring of the scheduler to the sources' tasks."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from reconciler.config import Config
from reconciler.core.findings import Code
from reconciler.daemon.docker import DockerFollower
from reconciler.daemon.driver import DriverFollower
from reconciler.daemon.scheduler import SLICE, Scheduler
from reconciler.daemon.units import UnitFollower
from reconciler.daemon.waiting import Bell
from reconciler.output.journal import Journal
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.tracked import Tracked
from reconciler.triggers.files import FileWatcher

BLIND_INTERVAL = 1.0  # between sweeps while inotify is down
SWEEP_GAP = 0.1  # between sweeps that events ask for
THOROUGH = 5  # every so many sweeps also look at containers without GPUs, and at every unit

_ABOUT_THE_DRIVER = (Code.UNRESOLVED_ID.code, Code.GPU_MISSING.code)


class Keeper:
    def __init__(self, config: Config, counts: Counter[str], on_repair: Callable[[float], None]) -> None:
        self.engine = Engine(config, records_dry_runs=True)
        self.host = self.engine.host
        self.swept_at = 0.0  # Unix time
        self.alive_at = time.monotonic()
        self.ready = asyncio.Event()
        self._counts = counts
        self._on_repair = on_repair
        self._journal = Journal()
        self._scheduler = Scheduler(self.engine, counts, self._after_look)
        self._files: FileWatcher | None = None
        self._sweep_due = Bell()
        self._docker = DockerFollower(self.engine, self._scheduler.request)
        self._driver = DriverFollower(self.engine, self._sweep_due.set)
        self._units = UnitFollower(self.engine, self._scheduler, self._journal, counts)
        self._scheduler.on_blind = self._sweep_due.set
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
                await self._docker.catch_up()
                await self._driver.catch_up()
                async for tracked in _gently(self.engine.registry):
                    if not tracked.status:
                        self._scheduler.look(tracked)
                await self._units.catch_up()
                answering = self._docker.answer, self._driver.answer, self._units.answer
                for job in (
                    *answering,
                    self._docker.listen,
                    self._driver.listen,
                    self._driver.poll,
                    self._sweeps,
                ):
                    tasks.create_task(job())
                await asyncio.sleep(0)  # so that their imports are done before we call ourselves ready
                self.ready.set()
        finally:
            self._scheduler.close()
            self._units.close()
            if self._files:
                asyncio.get_running_loop().remove_reader(self._files.fileno())
                self._files.close()
            await self.engine.close()

    def _after_look(self, tracked: Tracked, outcome: Outcome) -> None:
        self._counts["drifts"] += outcome.lost
        if outcome.tried and tracked.status:
            self._counts["repairs failed" if tracked.status.missing else "repairs"] += 1
            self._on_repair(outcome.seconds)
        doubts = (tracked.entitlement.doubt, *tracked.entitlement.partial_doubts)
        if self._journal.record(tracked, outcome) and any(d and d.code in _ABOUT_THE_DRIVER for d in doubts):
            self._sweep_due.set()  # the driver may have changed unannounced
        for follower in (self._docker, self._driver, self._units):
            follower.consider(tracked)

    def _forget(self, tracked: Tracked) -> None:
        self._scheduler.forget(tracked)
        self._journal.forget(tracked)
        self._docker.backlog.waiting.discard(tracked)
        self._units.backlog.waiting.discard(tracked)

    async def _sweeps(self) -> NoReturn:
        number = 0
        while True:
            await asyncio.sleep(SWEEP_GAP)
            interval = self.host.config.sweep_interval
            if self.host.trouble.get("inotify") or self.host.trouble.get("driver"):
                interval = min(interval, BLIND_INTERVAL)
            await self._sweep_due.rung(interval - SWEEP_GAP)
            number += 1
            await self._sweep(number)

    async def _sweep(self, number: int) -> None:
        engine, host = self.engine, self.host
        self._watch_files()
        await engine.refresh_sources()
        self._scheduler.start_scan()
        found = [tracked async for tracked in _gently(engine.registry.scan())]
        # Children are described before their parents, so that a shared cgroup is known as such.
        async for tracked in _gently(reversed(found)):
            if tracked in engine.registry and not tracked.description and (tracked.site.nested or not number):
                engine.adopt(tracked)
        async for tracked in _gently(engine.registry):
            if tracked.description and not (tracked.is_reported or tracked.places) and number % THOROUGH:
                continue
            if tracked.status and tracked.status.restored and number:
                tracked.status = replace(tracked.status, restored=())
            tracked.risk_is_stale |= tracked.is_guarded and number % THOROUGH == 0
            engine.revisit(tracked)
            self._scheduler.look(tracked)
        self._scheduler.finish_scan()
        self._journal.record_node(host)
        self.swept_at, self.alive_at = time.time(), time.monotonic()

    def _watch_files(self) -> None:
        if self._files:
            self._files.arm()
            return
        with suppress(OSError):  # the scheduler reports inotify
            self._files = FileWatcher([self.host.checkpoint.path, self.host.isolation.path])
            asyncio.get_running_loop().add_reader(self._files.fileno(), self._on_files)

    def _on_files(self) -> None:
        if self._files and self._files.read():
            self.engine.refresh_files(force=True)


async def _gently(containers: Iterable[Tracked]) -> AsyncIterator[Tracked]:
    """Gives way to repairs between items."""
    deadline = time.monotonic() + SLICE
    for tracked in containers:
        yield tracked
        if time.monotonic() > deadline:
            await asyncio.sleep(0)
            deadline = time.monotonic() + SLICE
