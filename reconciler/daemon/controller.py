"""Runs the periodic sweep over all containers, and connects the scheduler to the data sources' tasks."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from reconciler.base import counters
from reconciler.base.errors import reason
from reconciler.base.threads import in_thread
from reconciler.base.waiting import RETRY, Wakeup, in_slices
from reconciler.cgroup.directory import Hierarchy
from reconciler.config import Config, Settings
from reconciler.core.findings import Code
from reconciler.daemon.cdi import CdiFollower
from reconciler.daemon.docker import DockerFollower
from reconciler.daemon.driver import DriverFollower
from reconciler.daemon.files import BundleFollower, FileFollower
from reconciler.daemon.incidents import IncidentFollower, StallDetector
from reconciler.daemon.queue import Priority
from reconciler.daemon.recovery import Recovery
from reconciler.daemon.scheduler import Scheduler
from reconciler.daemon.standby import Standby
from reconciler.daemon.units import UnitFollower
from reconciler.kubernetes.publisher import EventPublisher
from reconciler.output.changes import ChangeLog
from reconciler.output.snapshot import Snapshot
from reconciler.prevention.absorbed import AbsorbedRewrites
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.state import TrackedContainer
from reconciler.triggers.refusals import RefusalListener

BLIND_INTERVAL = 1.0  # between sweeps while inotify is down
SWEEP_GAP = 0.1  # between sweeps that events ask for
THOROUGH = 5  # every Nth sweep also checks containers without GPUs, and every systemd unit
WRITE_TIME = 0.5  # how long to wait for a repair that is running in a thread

_ABOUT_THE_DRIVER = (Code.UNRESOLVED_ID.code, Code.GPU_MISSING.code)

log = logging.getLogger(__name__)


class Controller:
    def __init__(self, config: Config, stalls: StallDetector) -> None:
        self.swept_at = 0.0  # Unix time
        self.alive_at = time.monotonic()
        self.ready = asyncio.Event()
        self._changes = ChangeLog()
        self._absorbed = AbsorbedRewrites()
        self._sweep_due = Wakeup()
        self._host_changed = Wakeup()
        engine = self.engine = Engine(
            config,
            records_dry_runs=True,
            on_change=self._host_changed.set,
            on_enter=self._enter,
            on_drop=self._forget,
        )
        self.host = engine.host
        self.refusals = RefusalListener(self.host, self._check_now)
        scheduler = self._scheduler = Scheduler(
            engine,
            self.host.health["inotify"],
            self._after_check,
            before_check=self.refusals.watch,
            on_missed_events=self._sweep_due.set,
            on_unnamed=self._look_for_bundles,
        )
        self._files = FileFollower(self.host, scheduler.request)
        self._bundles = BundleFollower(engine, scheduler.request)
        self._docker = DockerFollower(engine, scheduler.request)
        self._driver = DriverFollower(engine, self._sweep_due.set, scheduler.request)
        self._units = UnitFollower(engine, scheduler, self._changes)
        self._events = EventPublisher(self.host)
        self.recovery = Recovery(engine, self.refusals, scheduler.request)
        self._incidents = IncidentFollower(engine, stalls, self.refusals, self.recovery, self._events)
        self.totals = self._incidents.totals
        self._cdi = CdiFollower(engine)
        self.standby = Standby(self.host, self._change_role, self._check_drifted)

    def snapshot(self) -> Snapshot:
        return Snapshot.of(self.host, self.engine.registry.states())._replace(cdi=self._cdi.readiness)

    def _enter(self, hierarchy: Hierarchy, cgroup: str) -> None:
        self._scheduler.listener.enter(hierarchy, cgroup)

    def _check_now(self, tracked: TrackedContainer) -> None:
        self._scheduler.request(tracked, Priority.URGENT)

    def _look_for_bundles(self) -> None:
        self._bundles.due.set()

    def apply(self, settings: Settings) -> None:
        """After this returns, no write starts under the old settings."""
        self.host.configure(settings)
        self.standby.check()
        self.refusals.configure()
        self._events.reconfigure()
        self._sweep_due.set()

    def _change_role(self) -> None:
        self.refusals.configure()
        self._incidents.note_role_change()
        self._sweep_due.set()

    def _check_drifted(self) -> None:
        """Checks the containers that lack devices, because another daemon's repair raises no event on v2."""
        for tracked in self.engine.registry:
            if tracked.state.status and tracked.state.status.missing:
                self._scheduler.request(tracked, Priority.BULK)

    async def finish_writes(self) -> None:
        await self.engine.filters.wait_for_threads(WRITE_TIME)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:

                def start(*jobs: Callable[[], Awaitable[object]]) -> None:
                    for job in jobs:
                        tasks.create_task(self._keep_running(job))

                self.standby.check()
                self.refusals.configure()
                start(self.standby.run, self._files.answer, self._follow_host, self._bundles.answer)
                # The first pass queries each slow source in turn, so that "ready" means every container was
                # checked.
                await self._sweep()
                await self._docker.catch_up()
                await self._settle()
                await self._driver.catch_up()
                await self._settle()
                await self._units.catch_up()
                await self._settle()
                start(self._docker.answer, self._driver.answer, self._units.answer)
                start(self._driver.poll, self._sweeps)
                start(self._driver.listen, self._docker.listen)
                await self._incidents.catch_up()
                await self.totals.catch_up()
                start(self._incidents.answer, self._incidents.affected.run, self._events.run)
                start(self.totals.answer, self._cdi.answer)
                self.ready.set()
        finally:
            await self._units.finish()
            self._scheduler.close()
            self._units.close()
            self._files.close()
            self._bundles.close()
            await self._incidents.finish()
            self.refusals.detach()
            await self.engine.close()
            await self.finish_writes()
            self.standby.close()

    async def _keep_running(self, job: Callable[[], Awaitable[object]]) -> NoReturn:
        """Restarts a task that fails, so that repairs continue.

        If sweeps keep failing, the watchdog ends us.
        """
        while True:
            try:
                await job()
            except Exception as error:
                counters.FAILURES.inc()
                log.error("%s failed, and will be restarted: %s", job.__qualname__, reason(error))
            await asyncio.sleep(RETRY)

    def _after_check(self, tracked: TrackedContainer, outcome: Outcome) -> None:
        self.refusals.after_check(tracked, was_denied=bool(outcome.denied))
        self.recovery.consider(tracked)
        state, was_absorbed = tracked.state, self._absorbed.is_new(tracked, outcome)
        if not self.host.standing_by_for:  # or the other daemon counts them too
            if was_absorbed:
                counters.PREVENTED_LOSSES.inc()
            if outcome.lost:
                counters.DRIFTS.inc()
            if outcome.repaired_by_another:
                counters.REPAIRS.inc()
        if outcome.tried and state.status:
            (counters.FAILED_REPAIRS if state.status.missing else counters.REPAIRS).inc()
            counters.REPAIR_SECONDS.observe(outcome.seconds)
        if outcome.was_written:
            self._units.backlog.add(tracked)
        if self._changes.note(state, outcome, self._incidents.note(tracked, outcome)):
            doubts = (state.entitlement.doubt, *state.entitlement.partial_doubts)
            if any(doubt and doubt.code in _ABOUT_THE_DRIVER for doubt in doubts):
                self._sweep_due.set()  # the driver may have changed without a uevent
        for follower in (self._files, self._docker, self._driver, self._units):
            follower.consider(tracked)

    def _forget(self, tracked: TrackedContainer) -> None:
        self.refusals.unwatch(tracked)
        self._scheduler.forget(tracked)
        self._absorbed.forget(tracked)
        self._changes.note_exit(tracked.cgroup.path)
        self._incidents.forget(tracked)
        self._docker.forget(tracked)
        self._files.backlog.waiting.discard(tracked)
        self._units.backlog.waiting.discard(tracked)

    async def _outdated(self) -> list[TrackedContainer]:
        return [
            tracked async for tracked in in_slices(self.engine.registry) if self.engine.is_outdated(tracked)
        ]

    async def _settle(self) -> None:
        """Checks the containers that a source has just answered for, and waits for each pending verdict."""
        unfinished = [tracked for tracked in self.engine.registry if tracked.state.check.unfinished]
        await self._scheduler.settle([*await self._outdated(), *unfinished])

    async def _follow_host(self) -> NoReturn:
        while True:
            await self._host_changed.wait_at_most(None)
            async for tracked in in_slices(await self._outdated()):
                self._scheduler.request(tracked, Priority.BULK)

    async def _sweeps(self) -> NoReturn:
        health = self.host.health
        while True:
            await asyncio.sleep(SWEEP_GAP)
            interval = self.host.config.sweep_interval
            if health["inotify"].is_down or health["driver"].is_down:
                interval = min(interval, BLIND_INTERVAL)
            await self._sweep_due.wait_at_most(interval - SWEEP_GAP)
            self.engine.sweep += 1
            await self._sweep()

    async def _sweep(self) -> None:
        registry, is_thorough = self.engine.registry, self.engine.sweep % THOROUGH == 0
        await self.host.refresh_driver()
        self._scheduler.listener.start_scan()
        found = [tracked async for tracked in in_slices(registry.walk()) if tracked]
        self._scheduler.listener.finish_scan()
        _, from_bundles = await asyncio.gather(self._files.catch_up(rearm=True), self._bundles.catch_up())
        found = list(dict.fromkeys(found + from_bundles))
        # Children come before their parents, so that a shared cgroup is known as such.
        await self._scheduler.check_all(
            t for t in reversed(found) if is_thorough or _needs_every_sweep(t) or self.refusals.lacks(t)
        )
        guarded = [tracked for tracked in found if tracked.places and tracked.state.is_guarded]
        self._units.backlog.add(*(t for t in guarded if is_thorough or t.state.unit.is_unsettled))
        snapshot = self.snapshot()
        shared = await in_thread(snapshot.shared_gpus) if snapshot.exclusive_ids else []
        self._changes.note_node(self.host.inventory, [*snapshot.node_findings, *shared])
        self._incidents.after_sweep()
        self._cdi.due.set()
        self.swept_at, self.alive_at = time.time(), time.monotonic()


def _needs_every_sweep(tracked: TrackedContainer) -> bool:
    return bool(tracked.places) or not tracked.state.status or tracked.state.is_reported
