"""Background threads, for work that may hang or take long. The event loop never waits for them.

An executor would not do: its threads keep the process from exiting, and hung calls would use them all up.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

IDLE_THREADS = 2
NICE_INCREMENT = 10  # added to the threads' nice value, so that a repair gets the CPU first
MAX_HUNG = 64
STALL = 0.05  # after this many seconds, the next call gets another thread

_Job = tuple[Callable[[], Any], asyncio.Future[Any]]
_idle: deque[SimpleQueue[_Job]] = deque()


def in_thread(call: Callable[[], T], *, is_high_priority: bool = False) -> asyncio.Future[T]:
    """Runs a call in a thread. Cancelling the future does not stop the call.

    A high-priority call runs at the event loop's CPU priority.
    """
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    if is_high_priority:
        threading.Thread(
            target=lambda: _report_to_loop(future, _attempt(call, future)), name="high-priority", daemon=True
        ).start()
        return future
    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_serve, args=(jobs,), name="background", daemon=True).start()
    jobs.put((call, future))
    return future


def _serve(jobs: SimpleQueue[_Job]) -> None:
    with suppress(OSError):
        os.nice(NICE_INCREMENT)  # on Linux this changes the calling thread alone
    while _serve_one(jobs):
        pass


def _serve_one(jobs: SimpleQueue[_Job]) -> bool:
    """Returns whether the thread stays for another job."""
    call, future = jobs.get()
    outcome = _attempt(call, future)
    # Mark the thread idle before the result arrives, or the loop's next call would start another thread.
    if stays := len(_idle) < IDLE_THREADS:
        _idle.append(jobs)
    _report_to_loop(future, outcome)
    return stays


def _attempt(call: Callable[[], T], future: asyncio.Future[T]) -> Callable[[], None]:
    """Makes the call, and returns a function that sets the future's result or exception."""
    try:
        return partial(future.set_result, call())
    except Exception as error:
        return partial(future.set_exception, error)


def _report_to_loop(future: asyncio.Future[T], outcome: Callable[[], None]) -> None:
    def report() -> None:
        if not future.cancelled():
            outcome()

    with suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(report)


class BlockingCalls(Generic[K, T]):
    """Calls that may hang, each under a key. A key is not called again until its last call has returned."""

    def __init__(self) -> None:
        self._running: set[K] = set()

    async def run_one(self, key: K, call: Callable[[], T], seconds: float) -> T | Exception:
        return (await self.run({key: call}, seconds))[key]

    async def run(self, calls: Mapping[K, Callable[[], T]], seconds: float) -> dict[K, T | Exception]:
        """Returns each key's result, exception or TimeoutError.

        One thread makes the calls in turn. If a call stalls, another thread takes over the rest.
        """
        waiting = deque(calls.items())
        results: dict[K, T | Exception] = {}

        def work() -> None:
            with suppress(IndexError):
                while True:
                    key, call = waiting.popleft()
                    if key in self._running or len(self._running) >= MAX_HUNG:
                        continue
                    self._running.add(key)
                    try:
                        results[key] = call()
                    except Exception as error:
                        results[key] = error
                    self._running.discard(key)

        threads: set[asyncio.Future[None]] = set()
        left = len(waiting)
        try:
            while waiting:
                if len(waiting) == left or not threads:
                    threads.add(in_thread(work))
                left = len(waiting)
                _, threads = await asyncio.wait(threads, timeout=STALL)
            if threads:
                await asyncio.wait(threads, timeout=seconds)
        finally:
            waiting.clear()
        return {key: results[key] if key in results else TimeoutError() for key in calls}
