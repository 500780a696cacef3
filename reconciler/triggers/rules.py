"""Notices a new device rule in a container that has no GPU, as when a tool lends it one.

Such containers are many and nothing in them is urgent. So they have an inotify instance of their own, which
is read in batches and never delays a repair. The sweep covers those that cannot be watched.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from inotify_simple import INotify, flags

from reconciler.base.errors import GoneError
from reconciler.cgroup.directory import Hierarchy
from reconciler.reconcile.state import TrackedContainer
from reconciler.triggers.cgroups import AttachedPrograms

BATCH_TIME = 0.05


class _Watch(NamedTuple):
    descriptor: int
    name: str  # the name in its events
    programs: AttachedPrograms | None  # on v2


class RuleListener:
    def __init__(
        self, hierarchy: Hierarchy, descriptor_budget: int, on_rule: Callable[[TrackedContainer], None]
    ) -> None:
        self._hierarchy = hierarchy
        self._descriptor_budget = descriptor_budget
        self._on_rule = on_rule
        self._inotify: INotify | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._watches: dict[TrackedContainer, _Watch | None] = {}
        self._by_descriptor: dict[int, dict[str, TrackedContainer]] = {}

    def watch(self, tracked: TrackedContainer, cgroup: str) -> None:
        """Call this before reading its filter. `cgroup` is the one that holds its processes."""
        if tracked in self._watches:
            return
        self._watches[tracked] = None
        with suppress(GoneError, OSError):
            watch = self._watches[tracked] = self._add(cgroup)
            if watch:
                self._by_descriptor.setdefault(watch.descriptor, {})[watch.name] = tracked

    def _add(self, cgroup: str) -> _Watch | None:
        if not self._inotify:
            self._inotify = INotify(nonblocking=True)
            self._listen()
        directory = self._hierarchy.directory(cgroup)
        if self._hierarchy.version == 1:
            return _Watch(self._inotify.add_watch(f"{directory}/devices.allow", flags.MODIFY), "", None)
        descriptor = self._inotify.add_watch(os.path.dirname(directory), flags.CLOSE_NOWRITE)
        programs = AttachedPrograms(self._hierarchy, cgroup)
        if programs.directory.fd >= self._descriptor_budget:
            programs.close()
            return None
        programs.have_changed()
        return _Watch(descriptor, os.path.basename(directory), programs)

    def unwatch(self, tracked: TrackedContainer) -> None:
        if not (watch := self._watches.pop(tracked, None)):
            return
        if watch.programs:
            watch.programs.close()
        names = self._by_descriptor.get(watch.descriptor, {})
        if names.get(watch.name) is tracked:
            del names[watch.name]
        if not names and self._inotify:
            self._by_descriptor.pop(watch.descriptor, None)
            with suppress(OSError):
                self._inotify.rm_watch(watch.descriptor)

    def _listen(self) -> None:
        if self._inotify:
            asyncio.get_running_loop().add_reader(self._inotify.fileno(), self._on_readable)

    def _on_readable(self) -> None:
        assert self._inotify
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._inotify.fileno())
        self._timer = loop.call_later(BATCH_TIME, self._read)

    def _read(self) -> None:
        assert self._inotify
        self._listen()
        events = self._inotify.read(timeout=0)
        touched = {self._by_descriptor.get(event.wd, {}).get(event.name) for event in events}
        has_overflowed = any(event.mask & flags.Q_OVERFLOW for event in events)
        for tracked in list(self._watches) if has_overflowed else filter(None, touched):
            if (watch := self._watches[tracked]) and (not watch.programs or watch.programs.have_changed()):
                self._on_rule(tracked)

    def close(self) -> None:
        for tracked in list(self._watches):
            self.unwatch(tracked)
        if self._timer:
            self._timer.cancel()
        if self._inotify:
            asyncio.get_running_loop().remove_reader(self._inotify.fileno())
            self._inotify.close()
