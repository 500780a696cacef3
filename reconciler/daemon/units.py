"""The task that checks and updates a container's systemd unit after its device filter changes."""

import asyncio
from contextlib import suppress
from typing import NoReturn

from reconciler.base.waiting import RETRY, Waitlist, in_slices
from reconciler.daemon.scheduler import Scheduler
from reconciler.output.changes import ChangeLog
from reconciler.prevention.preventer import Preventer, has_unit_work
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.state import TrackedContainer

DELAY = 0.1  # lets a reload finish before we call systemd
FINISH_TIME = 1.0  # leaves some of the process's STOP_TIME for the history


class UnitFollower:
    def __init__(self, engine: Engine, scheduler: Scheduler, changes: ChangeLog) -> None:
        self.backlog = Waitlist[TrackedContainer]()
        self._engine = engine
        self._scheduler = scheduler
        self._changes = changes
        self._preventer = Preventer(engine, scheduler.is_quiet)

    def consider(self, tracked: TrackedContainer) -> None:
        state = tracked.state
        if state.unit.revision != state.check.revision and has_unit_work(state):
            self.backlog.add(tracked)

    async def catch_up(self) -> None:
        asking = self.backlog.take()
        await self._preventer.protect(asking, self._scheduler.request)
        async for tracked in in_slices(asking):
            if tracked in self._engine.registry:
                self._changes.note(tracked.state, Outcome())
                self.consider(tracked)

    async def answer(self) -> NoReturn:
        host, health = self._engine.host, self._preventer.systemd.health
        while True:
            if health.is_down:
                await asyncio.sleep(RETRY)
                await self._preventer.check_bus()
            elif not await self.backlog.wait_at_most(host.config.sweep_interval) and health.is_used:
                await self._preventer.check_bus()
            # A container that has just started is protected at once.
            is_new = any(
                t.state.is_guarded and t.state.unit.risk.at_risk is None for t in self.backlog.waiting
            )
            await asyncio.sleep(0.001 if is_new else DELAY)
            await self.catch_up()

    async def finish(self) -> None:
        """Changes the units whose containers live on our copy of systemd's program, before we exit.

        With no daemon to remove it, a copy would go on denying whatever the owner allows later.
        """
        bridged = [tracked for tracked in self._engine.registry if tracked.state.check.has_copies]
        with suppress(TimeoutError):
            async with asyncio.timeout(FINISH_TIME):
                changed = await self._preventer.protect(bridged, seconds=FINISH_TIME / 3)
                await self._scheduler.check_all(changed)
        await self._preventer.hand_back(bridged)

    def close(self) -> None:
        self._preventer.systemd.close()
