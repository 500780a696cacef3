"""Notices the driver loading and unloading, and asks NVML for the containers that need it."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from reconciler.base.errors import reason
from reconciler.base.waiting import RETRY, Backoff, Wakeup
from reconciler.reconcile import lookups
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import TrackedContainer
from reconciler.triggers import uevents

MAJORS_POLL = 5.0
NVML_RETRY = (5.0, 600.0)  # the first and the longest wait


class DriverFollower:
    def __init__(
        self,
        engine: Engine,
        sweep: Callable[[], None],
        request_check: Callable[[TrackedContainer], None],
    ) -> None:
        self._engine = engine
        self._host = engine.host
        self._sweep = sweep
        self._request_check = request_check
        self._nvml_due = Wakeup()

    def consider(self, tracked: TrackedContainer) -> None:
        if tracked.state.awaits == "nvml":
            self._nvml_due.set()

    async def catch_up(self) -> None:
        self._nvml_due.clear()
        for tracked in await lookups.survey_gpus(self._engine):
            self._request_check(tracked)

    async def answer(self) -> NoReturn:
        backoff, health = Backoff(*NVML_RETRY), self._host.health["nvml"]
        while True:
            is_wanted = any(state.entitlement.wants_nvml for state in self._engine.registry.states())
            if not is_wanted and health.is_down:
                health.unused()
            if await self._nvml_due.wait_at_most(backoff.next() if is_wanted else None):
                backoff.reset()
            await self.catch_up()

    async def listen(self) -> NoReturn:
        health = self._host.health["uevents"]
        while True:
            try:
                async for _ in uevents.driver_changes(health.up):
                    self._on_change()
            except Exception as error:  # pyroute2 raises both socket errors and its own
                health.down(reason(error))
            await asyncio.sleep(self._host.config.sweep_interval)

    async def poll(self) -> NoReturn:
        """Polls /proc/devices, because uevents do not reach every network namespace.

        A major that NVIDIA's driver has released may soon belong to another driver.
        """
        while True:
            known = self._host.inventory.registered
            await asyncio.sleep(MAJORS_POLL)
            self._host.refresh_majors()
            if self._host.inventory.registered != known:
                self._on_change()

    def _on_change(self) -> None:
        self._host.refresh_majors()
        self._sweep()
        # The GPUs appear in procfs some time after the module's uevent, so sweep again later.
        asyncio.get_running_loop().call_later(RETRY, self._sweep)
