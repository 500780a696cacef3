"""Follows the files that raise events: the checkpoint, the isolation list, and the runtimes' bundles."""

import asyncio
import glob
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NoReturn

from reconciler.base.threads import BlockingCalls
from reconciler.base.waiting import RETRY, Backoff, Waitlist, Wakeup
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import TrackedContainer
from reconciler.sources.host import Host
from reconciler.triggers.files import FileWatcher

# The shortest and the longest pause between the looks that follow a new bundle. Its cgroup comes later.
BUNDLE_POLL = (0.1, 12.8)


class _Listener:
    def __init__(self, globs: Iterable[str], on_change: Callable[[], None]) -> None:
        self._globs = tuple(globs)
        self._on_change = on_change
        self._watcher: FileWatcher | None = None
        self._arming = BlockingCalls[str, None]()

    async def arm(self, seconds: float) -> None:
        if not self._watcher:
            with suppress(OSError):  # the cgroup watcher already reports inotify failures
                self._watcher = FileWatcher(self._globs)
                asyncio.get_running_loop().add_reader(self._watcher.fileno(), self._on_readable)
        if self._watcher:
            await self._arming.run_one("arm", self._watcher.arm, seconds)

    def _on_readable(self) -> None:
        if self._watcher and self._watcher.has_events():
            self._on_change()

    def close(self) -> None:
        if self._watcher:
            asyncio.get_running_loop().remove_reader(self._watcher.fileno())
            self._watcher.close()


class FileFollower:
    """Reads the checkpoint and the isolation list when they change, and for each new pod."""

    def __init__(self, host: Host, request_check: Callable[[TrackedContainer], None]) -> None:
        self.backlog = Waitlist[TrackedContainer]()
        self._host = host
        self._request_check = request_check
        paths = host.files.checkpoint.path, host.files.isolation.path
        self._listener = _Listener(map(glob.escape, paths), self._on_change)
        self._has_changed = False

    def consider(self, tracked: TrackedContainer) -> None:
        if tracked.state.awaits == "checkpoint":
            self.backlog.add(tracked)

    async def catch_up(self, *, rearm: bool = False) -> None:
        waiting, has_changed, self._has_changed = self.backlog.take(), self._has_changed, False
        if rearm or has_changed:
            await self._listener.arm(self._host.config.source_timeout)
        await self._host.read_files(force=has_changed)
        for tracked in waiting:
            self._request_check(tracked)
        if self._host.files.is_hung and rearm:
            self.backlog.set()

    async def answer(self) -> NoReturn:
        while True:
            await self.backlog.wait_at_most(RETRY if self._host.files.is_hung else None)
            await self.catch_up()

    def _on_change(self) -> None:
        self._has_changed = True
        self.backlog.set()

    def close(self) -> None:
        self._listener.close()


class BundleFollower:
    """Finds the new containers that the cgroup tree's events do not show."""

    def __init__(self, engine: Engine, request_check: Callable[[TrackedContainer], None]) -> None:
        self.due = Wakeup()
        self._host = engine.host
        self._registry = engine.registry
        self._request_check = request_check
        self._listener = _Listener(engine.bundles.patterns, self.due.set)

    async def catch_up(self) -> list[TrackedContainer]:
        await self._listener.arm(self._host.timeout())
        return await self._registry.read_unmatched_bundles()

    async def answer(self) -> NoReturn:
        backoff, pause = Backoff(*BUNDLE_POLL), None
        while True:
            if await self.due.wait_at_most(pause):
                backoff.reset()
                found = await self.catch_up()
            else:
                found = await self._registry.read_unmatched_bundles()
            pause = None if backoff.is_at_longest else backoff.next()
            for tracked in found:
                self._request_check(tracked)
            await asyncio.sleep(BUNDLE_POLL[0])

    def close(self) -> None:
        self._listener.close()
