"""Reads the cgroup tree's inotify events on the event loop, and passes them to callbacks."""

import asyncio
import time
from collections.abc import Callable, Sequence, Set

from reconciler.base.errors import GoneError, reason
from reconciler.base.health import Health
from reconciler.cgroup.hierarchy import Hierarchy
from reconciler.reconcile.tracked import Tracked
from reconciler.triggers.cgroups import AncestorClosed, CgroupWatcher, Event, Place
from reconciler.triggers.pacing import NoiseBudget
from reconciler.triggers.programs import AttachedPrograms


class CgroupListener:
    """`on_batch` is called after each batch of events, and returns whether any of them was useful."""

    def __init__(
        self,
        mount: str,
        health: Health,
        on_event: Callable[[Event, float], None],
        on_batch: Callable[[], bool],
    ) -> None:
        self.on_missed_events: Callable[[], None] = lambda: None  # called when events will be missed
        self._mount = mount
        self._health = health
        self._on_event = on_event
        self._on_batch = on_batch
        self._watcher: CgroupWatcher | None = None
        self._noise = NoiseBudget()
        self._programs: dict[Place, AttachedPrograms] = {}  # by ancestor cgroup

    def start_scan(self) -> None:
        if not self._watcher:
            try:
                self._watcher = CgroupWatcher(self._mount)
            except OSError as error:
                self._health.down(f"{reason(error)}; raise fs.inotify.max_user_instances")
                return
            self._listen()
        self._watcher.start_scan()

    def finish_scan(self) -> None:
        if watcher := self._watcher:
            watcher.finish_scan()
            self._health.report(watcher.error)
            for place in [place for place in self._programs if not watcher.below(place)]:
                self._programs.pop(place).close()

    def enter(self, hierarchy: Hierarchy, cgroup: str) -> None:
        if self._watcher:
            self._watcher.enter(hierarchy, cgroup)
            self._check_watches(self._watcher)

    def watch(self, tracked: Tracked) -> bool:
        """Returns whether every watch is in place."""
        if not self._watcher:
            return False
        is_watched = self._watcher.watch(tracked)
        self._check_watches(self._watcher)
        return is_watched

    def watch_children(self, tracked: Tracked, cgroups: Sequence[str]) -> None:
        if self._watcher:
            self._watcher.watch_children(tracked, cgroups)
            self._check_watches(self._watcher)

    def unwatch(self, tracked: Tracked) -> None:
        if self._watcher:
            self._watcher.unwatch(tracked)

    def _check_watches(self, watcher: CgroupWatcher) -> None:
        if watcher.error and not self._health.is_down:
            self._health.down(watcher.error)
            self.on_missed_events()

    def affected_by(self, event: AncestorClosed) -> Set[Tracked]:
        """The containers below that cgroup, if its programs have changed since we last asked."""
        place = event.hierarchy, event.cgroup
        if not (below := self._watcher.below(place) if self._watcher else None):
            return frozenset()
        try:
            # A cgroup that was removed and made again has other containers below it.
            if place in self._programs and not self._programs[place].directory.exists():
                self._programs.pop(place).close()
            if place not in self._programs:
                self._programs[place] = AttachedPrograms(*place)
        except (GoneError, OSError):
            return frozenset()
        return below if self._programs[place].have_changed() else frozenset()

    def drain(self) -> None:
        now = time.monotonic()
        for event in self._watcher.read() if self._watcher else ():
            self._on_event(event, now)

    def _listen(self) -> None:
        if self._watcher:
            asyncio.get_running_loop().add_reader(self._watcher.fileno(), self._on_readable)

    def _on_readable(self) -> None:
        self.drain()
        if not self._on_batch() and self._noise.spend(time.monotonic()) and self._watcher:
            loop = asyncio.get_running_loop()
            loop.remove_reader(self._watcher.fileno())
            loop.call_later(NoiseBudget.PAUSE, self._listen)

    def note_repair(self) -> None:
        self._noise.refill()

    def close(self) -> None:
        if watcher := self._watcher:
            self._watcher = None
            asyncio.get_running_loop().remove_reader(watcher.fileno())
            watcher.close()
        while self._programs:
            self._programs.popitem()[1].close()
