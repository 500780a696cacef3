"""Has each container's unit looked at, and told, after its filter changes."""

import asyncio
from collections import Counter
from typing import NoReturn

from reconciler.daemon.scheduler import Scheduler
from reconciler.daemon.waiting import RETRY, Backlog
from reconciler.output.journal import Journal
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.prevent import Preventer
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.tracked import Tracked

DELAY = 0.1  # lets a reload finish before we call systemd


class UnitFollower:
    def __init__(self, engine: Engine, scheduler: Scheduler, journal: Journal, counts: Counter[str]) -> None:
        self._engine = engine
        self._scheduler = scheduler
        self._journal = journal
        self._preventer = Preventer(engine, counts, scheduler.is_quiet)
        self.backlog = Backlog()

    def consider(self, tracked: Tracked) -> None:
        if tracked.risk_is_stale and tracked.status:
            self.backlog.add(tracked)

    async def catch_up(self) -> None:
        asking = self.backlog.take()
        for tracked in await self._preventer.protect(asking):
            self._scheduler.request(tracked)
        for tracked in asking:
            if tracked in self._engine.registry:
                self._journal.record(tracked, Outcome())
                self.consider(tracked)

    async def answer(self) -> NoReturn:
        host = self._engine.host
        while True:
            if host.trouble.get("systemd"):
                await asyncio.sleep(RETRY)
                await self._preventer.check_bus()
            elif not await self.backlog.rung(host.config.sweep_interval) and "systemd" in host.trouble:
                await self._preventer.check_bus()
            # A container that has just started is protected at once.
            is_new = any(
                tracked.is_guarded and tracked.risk.at_risk is None for tracked in self.backlog.waiting
            )
            await asyncio.sleep(0 if is_new else DELAY)
            await self.catch_up()

    def close(self) -> None:
        self._preventer.systemd.close()
