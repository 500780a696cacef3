"""Notices the driver loading and unloading, and asks NVML for the containers that need it."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from reconciler.base.errors import reason
from reconciler.daemon.waiting import RETRY, Bell
from reconciler.reconcile import enquiries
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.tracked import Tracked
from reconciler.triggers import uevents

MAJORS_POLL = 5.0
NVML_RETRY = (5.0, 600.0)  # the first and the longest wait


class DriverFollower:
    def __init__(self, engine: Engine, sweep: Callable[[], None]) -> None:
        self._engine = engine
        self._host = engine.host
        self._sweep = sweep
        self._nvml_due = Bell()

    def consider(self, tracked: Tracked) -> None:
        if tracked.awaits == "nvml":
            self._nvml_due.set()

    async def catch_up(self) -> None:
        self._nvml_due.clear()
        await enquiries.ask_nvml(self._engine)

    async def answer(self) -> NoReturn:
        delay = NVML_RETRY[0]
        while True:
            wanted = any(tracked.entitlement.wants_nvml for tracked in self._engine.registry)
            if not wanted and self._host.trouble.get("nvml"):
                del self._host.trouble["nvml"]
            is_new = await self._nvml_due.rung(delay if wanted else None)
            delay = NVML_RETRY[0] if is_new else min(2 * delay, NVML_RETRY[1])
            await self.catch_up()

    async def listen(self) -> NoReturn:
        while True:
            try:
                async for _ in uevents.driver_changes(lambda: self._host.note("uevents")):
                    self._on_change()
            except OSError as error:
                self._host.note("uevents", reason(error))
            await asyncio.sleep(self._host.config.sweep_interval)

    async def poll(self) -> NoReturn:
        """Uevents do not reach every network namespace, and an old major may soon be another driver's."""
        while True:
            known = self._host.inventory.registered
            await asyncio.sleep(MAJORS_POLL)
            self._engine.majors_moved()
            if self._host.inventory.registered != known:
                self._on_change()

    def _on_change(self) -> None:
        self._engine.majors_moved()
        self._sweep()
        # The GPUs appear in procfs only after the module has announced itself.
        asyncio.get_running_loop().call_later(RETRY, self._sweep)
