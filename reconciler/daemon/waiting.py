"""What the tasks share."""

import asyncio
from contextlib import suppress

from reconciler.reconcile.tracked import Tracked

RETRY = 2.0  # seconds before a source that is down is asked again


class Bell(asyncio.Event):
    async def rung(self, seconds: float | None) -> bool:
        """Waits at most that long. Returns whether it was rung, and resets it."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.wait()
        was_set = self.is_set()
        self.clear()
        return was_set


class Backlog(Bell):
    """Containers that wait for a source."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting: set[Tracked] = set()

    def add(self, *containers: Tracked) -> None:
        self.waiting.update(containers)
        if containers:
            self.set()

    def take(self) -> set[Tracked]:
        taken, self.waiting = self.waiting, set()
        return taken
