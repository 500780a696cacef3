"""Reads the checkpoint and the isolation list when they change, and for each new pod."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from reconciler.base.threads import BlockingCalls
from reconciler.daemon.waiting import RETRY, Waitlist
from reconciler.reconcile.tracked import Tracked
from reconciler.sources.host import Host
from reconciler.triggers.files import FileWatcher


class FileFollower:
    def __init__(self, host: Host, look: Callable[[Tracked], None]) -> None:
        self.backlog = Waitlist()
        self._host = host
        self._request_check = look
        self._watcher: FileWatcher | None = None
        self._arming = BlockingCalls[str, None]()
        self._has_changed = False

    def consider(self, tracked: Tracked) -> None:
        if tracked.state.awaits == "checkpoint":
            self.backlog.add(tracked)

    async def catch_up(self, *, rearm: bool = False) -> None:
        waiting, has_changed, self._has_changed = self.backlog.take(), self._has_changed, False
        if rearm or has_changed:
            await self._arm()
        await self._host.read_files(force=has_changed)
        for tracked in waiting:
            self._request_check(tracked)
        if self._host.files.is_hung and rearm:
            self.backlog.set()

    async def answer(self) -> NoReturn:
        while True:
            await self.backlog.wait_at_most(RETRY if self._host.files.is_hung else None)
            await self.catch_up()

    async def _arm(self) -> None:
        if not self._watcher:
            with suppress(OSError):  # the cgroup watcher already reports inotify failures
                files = self._host.files
                self._watcher = FileWatcher([files.checkpoint.path, files.isolation.path], armed=False)
                asyncio.get_running_loop().add_reader(self._watcher.fileno(), self._on_readable)
        if self._watcher:
            await self._arming.run_one("arm", self._watcher.arm, self._host.config.source_timeout)

    def _on_readable(self) -> None:
        if self._watcher and self._watcher.has_events():
            self._has_changed = True
            self.backlog.set()

    def close(self) -> None:
        if self._watcher:
            asyncio.get_running_loop().remove_reader(self._watcher.fileno())
            self._watcher.close()
