"""The daemon's work queue.

A key is queued at most once and is processed by one caller at a time. If its work fails, only that key is
retried.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable, Iterable
from enum import IntEnum
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from reconciler.base.threads import STALL
from reconciler.base.waiting import SLICE, Backoff, in_slices

K = TypeVar("K", bound=Hashable)


class _Routine(NamedTuple, Generic[K]):
    key: K
    blocks_until: float  # the next routine item waits for this one until then


RemainingWork = Coroutine[Any, Any, None] | None  # the part of an item's work that has to wait, if any

RETRY = (0.05, 30.0)  # the first and the longest wait after a failure


class Priority(IntEnum):
    URGENT = 0  # a container may have lost its devices
    NORMAL = 1
    BULK = 2  # a pass over all containers


class WorkQueue(Generic[K]):
    def __init__(
        self, work: Callable[[K, Priority], RemainingWork], on_failure: Callable[[K, Exception], None]
    ) -> None:
        self._work = work
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._lanes: tuple[OrderedDict[K, None], ...] = tuple(OrderedDict() for _ in Priority)
        self._queued: dict[K, Priority] = {}  # a key that is running waits here, and not in a lane
        self._running: dict[K, asyncio.Task[None]] = {}
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._backoffs: dict[K, Backoff] = {}
        self._is_closed = False
        self._next_slice: asyncio.TimerHandle | None = None
        # Routine items run one at a time, so that at most one thread competes with repairs for the GIL.
        self._routine: _Routine[K] | None = None
        self._unstarted: set[K] = set()  # these two sets hold the keys that `run_all` waits for
        self._unfinished: set[K] = set()
        self._all_done = asyncio.Event()

    def add(self, key: K, priority: Priority) -> None:
        self.put(key, priority)
        self.wake()

    def put(self, key: K, priority: Priority) -> None:
        """Like `add`, but the caller must then call `run_urgent` or `wake`."""
        if self._is_closed:
            return
        earlier = self._queued.get(key)
        if earlier is not None:
            if earlier <= priority:
                return
            self._lanes[earlier].pop(key, None)
        self._queued[key] = priority
        if key not in self._running:
            self._lanes[priority][key] = None

    def wake(self) -> None:
        if any(self._lanes):
            self._resume_at(0)

    def add_at(self, key: K, moment: float, priority: Priority) -> None:
        """Queues the key later.

        The earliest time wins, and any work on the key before then cancels the timer.
        """
        if timer := self._timers.get(key):
            if timer.when() <= moment:
                return
            timer.cancel()
        self._timers[key] = self._loop.call_at(moment, self._on_timer, key, priority)

    def _on_timer(self, key: K, priority: Priority) -> None:
        del self._timers[key]
        self.put(key, priority)
        self.run_urgent()

    def forget(self, key: K) -> None:
        self._unqueue(key)
        self._backoffs.pop(key, None)
        self._unstarted.discard(key)
        self._note_done(key)

    async def run_all(self, keys: Iterable[K]) -> None:
        """Queues the keys at the lowest priority, and waits until each has been processed."""
        async for key in in_slices(keys):
            self._unstarted.add(key)
            self._unfinished.add(key)
            self.add(key, Priority.BULK)
        while self._unfinished:
            self._all_done.clear()
            await self._all_done.wait()

    def run_urgent(self) -> None:
        """Runs the urgent items now, and the others soon."""
        self._run_urgent()
        self.wake()

    def _run_urgent(self) -> None:
        lane = self._lanes[Priority.URGENT]
        for key in list(lane):
            if key in lane:
                self._start(key, Priority.URGENT)

    def _resume_at(self, moment: float) -> None:
        # A timer runs after the events that are due, whereas call_soon would run before them.
        if self._next_slice:
            if self._next_slice.when() <= moment:
                return
            self._next_slice.cancel()
        self._next_slice = self._loop.call_at(moment, self._run_slice)

    def _run_slice(self) -> None:
        self._next_slice = None
        self._run_urgent()
        deadline = time.monotonic() + SLICE
        while lane := self._lanes[Priority.NORMAL] or self._lanes[Priority.BULK]:
            now = time.monotonic()
            if (last := self._routine) and last.key in self._running and now < last.blocks_until:
                self._resume_at(last.blocks_until)
                return
            if now > deadline:
                self._resume_at(0)
                return
            key = next(iter(lane))
            self._routine = _Routine(key, now + STALL)
            self._start(key, self._queued[key])

    def _unqueue(self, key: K) -> None:
        if (priority := self._queued.pop(key, None)) is not None:
            self._lanes[priority].pop(key, None)
        if timer := self._timers.pop(key, None):
            timer.cancel()

    def _start(self, key: K, priority: Priority) -> None:
        self._unqueue(key)
        self._unstarted.discard(key)
        try:
            remaining = self._work(key, priority)
        except Exception as error:
            self._finish(key, error)
            return
        if remaining is None:
            self._finish(key, None)
            return
        task = self._running[key] = self._loop.create_task(remaining)
        task.add_done_callback(partial(self._on_task_done, key))
        if (again := self._queued.get(key)) is not None:
            self._lanes[again].pop(key, None)

    def _on_task_done(self, key: K, task: asyncio.Task[None]) -> None:
        del self._running[key]
        if task.cancelled():
            return
        if (again := self._queued.get(key)) is not None:
            self._lanes[again][key] = None
        error = task.exception()
        self._finish(key, error if isinstance(error, Exception) else None)
        self.wake()

    def _finish(self, key: K, error: Exception | None) -> None:
        """Ends an item's work. After an error, schedules a retry with exponential back-off."""
        if key not in self._unstarted:
            self._note_done(key)
        if not error:
            self._backoffs.pop(key, None)
            return
        delay = self._backoffs.setdefault(key, Backoff(*RETRY)).next()
        self.add_at(key, time.monotonic() + delay, Priority.NORMAL)
        self._on_failure(key, error)

    def _note_done(self, key: K) -> None:
        if self._unfinished:
            self._unfinished.discard(key)
            if not self._unfinished:
                self._all_done.set()

    async def drain(self) -> None:
        """Starts no more work, and waits for the work that has begun."""
        self._stop()
        if self._running:
            await asyncio.wait(self._running.values())

    def _stop(self) -> None:
        self._is_closed = True
        for key in [*self._queued, *self._timers]:
            self.forget(key)

    def close(self) -> None:
        self._stop()
        for task in self._running.values():
            task.cancel()
        if self._next_slice:
            self._next_slice.cancel()
