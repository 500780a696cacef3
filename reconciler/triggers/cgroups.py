"""inotify on the cgroup tree.

Neither `devices.list` nor a BPF attach raises an event, so we watch what does:

- v1: writes to `devices.deny` and `devices.allow`, on the container, its ancestors and its children; and
  other processes' reads of `devices.list` and opens of `freezer.state`, which show that runc is at work.
- v2: the attacher closing the cgroup's directory. That is watched from the parent, where it is not mixed
  with every read of the container's statistics. Its ancestors are watched in the same way.
"""

import asyncio
import errno
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from typing import NamedTuple

from inotify_simple import INotify, flags

from reconciler.base.errors import GoneError, reason
from reconciler.base.health import Health
from reconciler.cgroup import bpf
from reconciler.cgroup.directory import Directory, Hierarchy, is_shield
from reconciler.reconcile.state import TrackedContainer
from reconciler.triggers.pacing import NoiseBudget, Sign

_CREATED_OR_REMOVED = int(flags.CREATE | flags.DELETE)
_MODIFY, _CLOSE_NOWRITE, _ISDIR = int(flags.MODIFY), int(flags.CLOSE_NOWRITE), int(flags.ISDIR)
_OPEN = int(flags.OPEN)
_OVERFLOW, _DELETE, _MASK_ADD = int(flags.Q_OVERFLOW), int(flags.DELETE), int(flags.MASK_ADD)
_FREEZER = Hierarchy(0, "")
Place = tuple[Hierarchy, str]
_LIMIT = re.compile(r"\.(max|low|weight|cpus|mems)\b")  # in the names of the v2 files that set a limit
_WRITES = {"devices.deny": Sign.DENY, "devices.allow": Sign.ALLOW}


class Touched(NamedTuple):
    tracked: TrackedContainer
    sign: Sign


class TreeChanged(NamedTuple):
    hierarchy: Hierarchy
    cgroup: str


class AncestorClosed(NamedTuple):
    """An ancestor of watched containers was closed.

    A program may have been attached to it. Far more often, a monitoring agent has only listed the directory.
    """

    hierarchy: Hierarchy
    cgroup: str


class Overflowed(NamedTuple):
    pass


Event = Touched | TreeChanged | AncestorClosed | Overflowed


class CgroupWatcher:
    def __init__(self, mount: str) -> None:
        """Raises OSError if an inotify instance cannot be created."""
        self._mount = mount
        self._inotify = INotify(nonblocking=True)
        self._places: dict[int, Place] = {}
        self._watches: dict[Place, int] = {}
        self._owners: dict[Place, TrackedContainer] = {}
        self._below: dict[Place, set[TrackedContainer]] = {}  # the watched containers under each ancestor
        self._inside: dict[Place, TrackedContainer] = {}  # the container of each watched v1 child cgroup
        self._owned: dict[TrackedContainer, list[Place]] = {}  # each container's keys in those three
        self._tree: set[Place] = set()
        self._entered: set[Place] = set()
        self._is_tree_current = self._has_overflowed = False
        self.error = ""  # why a watch was refused since the last `start_scan`

    def fileno(self) -> int:
        return int(self._inotify.fileno())

    def start_scan(self) -> None:
        self._entered, self.error = set(), ""
        self._is_tree_current, self._has_overflowed = not self._has_overflowed, False

    def enter(self, hierarchy: Hierarchy, cgroup: str) -> None:
        """Watches for children that come and go."""
        place, parent = (hierarchy, cgroup), (hierarchy, cgroup.rpartition("/")[0] or "/")
        # If the cgroup had been removed and recreated, its parent's watch would have reported that.
        is_watched = self._is_tree_current and place in self._tree and parent in self._tree
        mask = _CREATED_OR_REMOVED | (_MODIFY if hierarchy.version == 1 else 0)
        if is_watched or self._add(place, hierarchy.directory(cgroup), mask):
            self._tree.add(place)
            self._entered.add(place)

    def finish_scan(self) -> None:
        for place in self._tree - self._entered:
            self._leave(place)

    def _leave(self, place: Place) -> None:
        self._tree.discard(place)
        self._entered.discard(place)
        self._release(place)

    def watch(self, tracked: TrackedContainer) -> bool:
        """Returns whether every watch is in place."""
        self.unwatch(tracked)
        owned = self._owned[tracked] = []
        done = True
        for hierarchy, cgroup in tracked.places:
            self._owners[hierarchy, cgroup] = tracked
            owned.append((hierarchy, cgroup))
            mask = _MODIFY if hierarchy.version == 1 else _CLOSE_NOWRITE
            for ancestor in _ancestors(cgroup):
                self._below.setdefault((hierarchy, ancestor), set()).add(tracked)
                owned.append((hierarchy, ancestor))
                done &= self._add((hierarchy, ancestor), hierarchy.directory(ancestor), mask)
            if hierarchy.version == 1:
                mask = _MODIFY | _CLOSE_NOWRITE | _CREATED_OR_REMOVED
                done &= self._add((hierarchy, cgroup), hierarchy.directory(cgroup), mask)
                if self._add((_FREEZER, cgroup), f"{self._mount}/freezer{cgroup}/freezer.state", _OPEN):
                    self._owners[_FREEZER, cgroup] = tracked
                    owned.append((_FREEZER, cgroup))
            elif not (tracked.state.description and tracked.state.description.oci_runtime == "runc"):
                # From 1.28 crun attaches through O_PATH, with no event. It writes the limits next.
                done &= self._add((hierarchy, cgroup), hierarchy.directory(cgroup), _MODIFY)
        return done

    def watch_children(self, tracked: TrackedContainer, cgroups: Sequence[str]) -> None:
        """Replaces the watches on a watched container's v1 children, without a gap for those that stay."""
        owned, hierarchy = self._owned.get(tracked), tracked.places[0][0]
        if owned is None:
            return
        places = {(hierarchy, cgroup) for cgroup in cgroups}
        for place in [each for each in owned if self._inside.get(each) is tracked and each not in places]:
            owned.remove(place)
            del self._inside[place]
            self._release(place)
        for place in places:
            if self._add(place, hierarchy.directory(place[1]), _MODIFY | _CREATED_OR_REMOVED):
                owned += [] if place in owned else [place]
                self._inside[place] = tracked

    def unwatch(self, tracked: TrackedContainer) -> None:
        for place in self._owned.pop(tracked, ()):
            for holders in (self._owners, self._inside):
                if holders.get(place) is tracked:
                    del holders[place]
            if below := self._below.get(place):
                below.discard(tracked)
                if not below:
                    del self._below[place]
            self._release(place)

    def below(self, place: Place) -> Set[TrackedContainer]:
        return self._below.get(place, frozenset())

    def _release(self, place: Place) -> None:
        if not any(place in users for users in (self._tree, self._owners, self._below, self._inside)):
            self._remove(place)

    def _add(self, place: Place, path: str, mask: int) -> bool:
        try:
            descriptor = self._inotify.add_watch(path, mask | _MASK_ADD)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                self.error = "no inotify watches are left; raise fs.inotify.max_user_watches"
            elif error.errno not in (errno.ENOENT, errno.ENODEV, errno.ENOTDIR):
                self.error = f"cannot watch {path}: {reason(error)}"
            return False
        if self._watches.get(place, descriptor) != descriptor:
            self._remove(place)
        self._watches[place], self._places[descriptor] = descriptor, place
        return True

    def _remove(self, place: Place) -> None:
        # The kernel keeps the watch on a removed cgroup until we remove the watch.
        if (descriptor := self._watches.pop(place, None)) is not None:
            self._places.pop(descriptor, None)
            with suppress(OSError):
                self._inotify.rm_watch(descriptor)

    def read(self) -> list[Event]:
        events: list[Event] = []
        for descriptor, mask, _, name in self._inotify.read(timeout=0):
            if mask & _OVERFLOW:
                self._is_tree_current, self._has_overflowed = False, True
                events.append(Overflowed())
            elif place := self._places.get(descriptor):
                hierarchy, _ = place
                if mask & _ISDIR:
                    if name:
                        self._add_directory_events(place, mask, name, events)
                elif hierarchy.version != 2:
                    self._add_file_events(place, mask, name, events)
                elif mask & _MODIFY and _LIMIT.search(name) and (tracked := self._owners.get(place)):
                    events.append(Touched(tracked, Sign.ATTACH))
        return events

    def _add_directory_events(self, parent: Place, mask: int, name: str, events: list[Event]) -> None:
        hierarchy, parent_cgroup = parent
        cgroup = f"{parent_cgroup.rstrip('/')}/{name}"
        place = hierarchy, cgroup
        if mask & _CREATED_OR_REMOVED:
            if mask & _DELETE:
                self._leave(place)
            if parent in self._tree:
                events.append(TreeChanged(hierarchy, cgroup))
            tracked = self._owners.get(parent) or self._inside.get(parent)
            if tracked and hierarchy.version == 1 and not is_shield(name):
                events.append(Touched(tracked, Sign.CHILD))
        elif hierarchy.version == 2:
            if tracked := self._owners.get(place):
                events.append(Touched(tracked, Sign.ATTACH))
            if place in self._below:
                events.append(AncestorClosed(hierarchy, cgroup))

    def _add_file_events(self, place: Place, mask: int, name: str, events: list[Event]) -> None:
        hierarchy, _ = place
        tracked = self._owners.get(place)
        write = _WRITES.get(name) if mask & _MODIFY else None
        if write and place in self._below:
            # A denial on a parent propagates to its children without an event on them.
            events += [Touched(below, write) for below in self._below[place] if below is not tracked]
        if write and place in self._inside:
            events.append(Touched(self._inside[place], Sign.CHILD))
        if not tracked:
            return
        if write:
            events.append(Touched(tracked, write))
        elif hierarchy is _FREEZER:
            events.append(Touched(tracked, Sign.FREEZER))
        elif name == "devices.list":
            events.append(Touched(tracked, Sign.READ))

    def close(self) -> None:
        self._inotify.close()


def _ancestors(cgroup: str) -> Iterator[str]:
    while cgroup != "/":
        cgroup = os.path.dirname(cgroup)
        yield cgroup


class AttachedPrograms:
    """Tells whether the device programs on a v2 cgroup have changed, after an event that says they may have.

    Most such events come from monitoring agents. Before mid-2024 (commit 702eb71fd650) even the closing of an
    O_PATH descriptor raised one. So the cgroup stays open, or each question would raise the next event.
    """

    def __init__(self, hierarchy: Hierarchy, cgroup: str) -> None:
        """Raises GoneError or OSError."""
        self.directory = Directory.open(cgroup, hierarchy.directory(cgroup) + "/")
        self._ids: tuple[int, ...] = ()

    def have_changed(self) -> bool:
        """Since the last call. At the first, whether there are any."""
        earlier = self._ids
        try:
            self._ids = bpf.query(self.directory.fd)[0]
        except OSError:
            return False  # the cgroup is gone, or a check of the container reports this
        return self._ids != earlier

    def close(self) -> None:
        self.directory.close()


class CgroupListener:
    """Reads the events on the event loop, and passes them to callbacks.

    `on_batch` is called after each batch of events, and returns whether any of them was useful.
    `on_missed_events` is called when a watch is refused.
    """

    def __init__(
        self,
        mount: str,
        health: Health,
        on_event: Callable[[Event, float], None],
        on_batch: Callable[[], bool],
        on_missed_events: Callable[[], None],
    ) -> None:
        self._on_missed_events = on_missed_events
        self._mount = mount
        self._health = health
        self._on_event = on_event
        self._on_batch = on_batch
        self._watcher: CgroupWatcher | None = None
        self._noise = NoiseBudget()
        self._programs: dict[Place, AttachedPrograms] = {}  # by ancestor cgroup

    def _opened(self) -> CgroupWatcher | None:
        if not self._watcher:
            try:
                self._watcher = CgroupWatcher(self._mount)
            except OSError as error:
                self._health.down(f"{reason(error)}; raise fs.inotify.max_user_instances")
            self._listen()
        return self._watcher

    def start_scan(self) -> None:
        if watcher := self._opened():
            watcher.start_scan()

    def finish_scan(self) -> None:
        if watcher := self._watcher:
            watcher.finish_scan()
            self._health.report(watcher.error)

    def enter(self, hierarchy: Hierarchy, cgroup: str) -> None:
        if self._watcher:
            self._watcher.enter(hierarchy, cgroup)
            self._check_watches(self._watcher)

    def watch(self, tracked: TrackedContainer) -> bool:
        """Returns whether every watch is in place."""
        if not (watcher := self._opened()):
            return False
        is_watched = watcher.watch(tracked)
        self._check_watches(watcher)
        return is_watched

    def watch_children(self, tracked: TrackedContainer, cgroups: Sequence[str]) -> None:
        if self._watcher:
            self._watcher.watch_children(tracked, cgroups)
            self._check_watches(self._watcher)

    def unwatch(self, tracked: TrackedContainer) -> None:
        if watcher := self._watcher:
            watcher.unwatch(tracked)
            for place in [place for place in self._programs if not watcher.below(place)]:
                self._programs.pop(place).close()

    def _check_watches(self, watcher: CgroupWatcher) -> None:
        if watcher.error and not self._health.is_down:
            self._health.down(watcher.error)
            self._on_missed_events()

    def affected_by(self, event: AncestorClosed) -> Set[TrackedContainer]:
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
