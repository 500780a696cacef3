"""How tasks wait, back off, and give way to repairs."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")

RETRY = 2.0  # seconds before a source that is down is asked again
SLICE = 0.001  # routine work gives way to events this often


class Backoff:
    """Pauses that double, from the first to the longest."""

    def __init__(self, first: float, longest: float) -> None:
        self._first, self._longest = first, longest
        self._last = 0.0

    @property
    def is_at_longest(self) -> bool:
        return self._last == self._longest

    def next(self) -> float:
        self._last = min(max(2 * self._last, self._first), self._longest)
        return self._last

    def reset(self) -> None:
        self._last = 0.0


class Wakeup(asyncio.Event):
    async def wait_at_most(self, seconds: float | None) -> bool:
        """Returns whether it was set, and clears it."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.wait()
        was_set = self.is_set()
        self.clear()
        return was_set


class Waitlist(Wakeup, Generic[T]):
    """Items that wait for a source."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting: set[T] = set()

    def add(self, *items: T) -> None:
        self.waiting.update(items)
        if items:
            self.set()

    def take(self) -> set[T]:
        taken, self.waiting = self.waiting, set()
        return taken


async def give_way() -> None:
    """Yields until pending I/O events are handled. With sleep(0), asyncio would resume before them."""
    await asyncio.sleep(1e-9)


async def in_slices(items: Iterable[T]) -> AsyncIterator[T]:
    """Iterates over the items, and yields to the event loop every SLICE so that repairs can run."""
    deadline = time.monotonic() + SLICE
    for item in items:
        yield item
        if time.monotonic() > deadline:
            await give_way()
            deadline = time.monotonic() + SLICE
