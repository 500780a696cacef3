"""inotify on the cgroup tree.

Neither `devices.list` nor a BPF attach raises an event, so we watch what does:

- v1: writes to `devices.deny` and `devices.allow`, on the container and on its ancestors; and other
  processes' reads of `devices.list` and writes to `freezer.state`, which show that runc is at work.
- v2: the attacher closing the cgroup's directory. That is watched from the parent, where it is not mixed
  with every read of the container's statistics. Its ancestors are watched in the same way.
"""

import errno
import os
from collections.abc import Iterator, Set
from contextlib import suppress
from typing import NamedTuple

from inotify_simple import INotify, flags, parse_events

from reconciler.base.errors import reason
from reconciler.cgroup.hierarchy import Hierarchy
from reconciler.reconcile.tracked import Tracked
from reconciler.triggers.pacing import Sign

_CREATED_OR_REMOVED = int(flags.CREATE | flags.DELETE)
_MODIFY, _CLOSE_NOWRITE, _ISDIR = int(flags.MODIFY), int(flags.CLOSE_NOWRITE), int(flags.ISDIR)
_OVERFLOW, _DELETE, _MASK_ADD = int(flags.Q_OVERFLOW), int(flags.DELETE), int(flags.MASK_ADD)
_READ_SIZE = 65536
_FREEZER = Hierarchy(0, "")


class Touched(NamedTuple):
    tracked: Tracked
    sign: Sign


class TreeChanged(NamedTuple):
    hierarchy: Hierarchy
    cgroup: str


class AncestorClosed(NamedTuple):
    """A program may have been attached above some containers. Far more often, a monitor has listed it."""

    hierarchy: Hierarchy
    cgroup: str


class Overflowed(NamedTuple):
    pass


Event = Touched | TreeChanged | AncestorClosed | Overflowed
Place = tuple[Hierarchy, str]
_WRITES = {"devices.deny": Sign.DENY, "devices.allow": Sign.ALLOW}


class CgroupWatcher:
    def __init__(self, mount: str) -> None:
        """Raises OSError when no inotify instance is to be had."""
        self._mount = mount
        self._inotify = INotify(nonblocking=True)
        self._places: dict[int, Place] = {}
        self._watches: dict[Place, int] = {}
        self._owners: dict[Place, Tracked] = {}
        self._below: dict[Place, set[Tracked]] = {}  # the watched containers under each ancestor
        self._owned: dict[Tracked, list[Place]] = {}  # its entries in both
        self._tree: set[Place] = set()
        self._entered: set[Place] = set()
        self.error = ""  # why a watch was refused since the last `start_scan`

    def fileno(self) -> int:
        return int(self._inotify.fileno())

    def start_scan(self) -> None:
        self._entered, self.error = set(), ""

    def enter(self, hierarchy: Hierarchy, cgroup: str) -> None:
        """Watches for children that come and go."""
        mask = _CREATED_OR_REMOVED | (_MODIFY if hierarchy.version == 1 else 0)
        if self._add((hierarchy, cgroup), hierarchy.directory(cgroup), mask):
            self._tree.add((hierarchy, cgroup))
            self._entered.add((hierarchy, cgroup))

    def finish_scan(self) -> None:
        for place in self._tree - self._entered:
            self._leave(place)

    def _leave(self, place: Place) -> None:
        self._tree.discard(place)
        self._entered.discard(place)
        self._release(place)

    def watch(self, tracked: Tracked) -> bool:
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
                done &= self._add((hierarchy, cgroup), hierarchy.directory(cgroup), _MODIFY | _CLOSE_NOWRITE)
                if self._add((_FREEZER, cgroup), f"{self._mount}/freezer{cgroup}/freezer.state", _MODIFY):
                    self._owners[_FREEZER, cgroup] = tracked
                    owned.append((_FREEZER, cgroup))
        return done

    def unwatch(self, tracked: Tracked) -> None:
        for place in self._owned.pop(tracked, ()):
            if self._owners.get(place) is tracked:
                del self._owners[place]
            if below := self._below.get(place):
                below.discard(tracked)
                if not below:
                    del self._below[place]
            self._release(place)

    def below(self, place: Place) -> Set[Tracked]:
        return self._below.get(place, frozenset())

    def _release(self, place: Place) -> None:
        if place not in self._tree and place not in self._owners and place not in self._below:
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
        # The kernel keeps the watch of a removed cgroup until it is told otherwise.
        if (descriptor := self._watches.pop(place, None)) is not None:
            self._places.pop(descriptor, None)
            with suppress(OSError):
                self._inotify.rm_watch(descriptor)

    def read(self) -> Iterator[Event]:
        try:
            data = os.read(self.fileno(), _READ_SIZE)
        except BlockingIOError:
            return
        for descriptor, mask, _, name in parse_events(data):
            if mask & _OVERFLOW:
                yield Overflowed()
            elif place := self._places.get(descriptor):
                if mask & _ISDIR:
                    if name:
                        yield from self._of_child(place, mask, name)
                elif place[0].version != 2:
                    yield from self._of_file(place, mask, name)

    def _of_child(self, parent: Place, mask: int, name: str) -> Iterator[Event]:
        place = hierarchy, cgroup = parent[0], f"{parent[1].rstrip('/')}/{name}"
        if mask & _CREATED_OR_REMOVED:
            if mask & _DELETE:
                self._leave(place)
            yield TreeChanged(hierarchy, cgroup)
        elif hierarchy.version == 2:
            if tracked := self._owners.get(place):
                yield Touched(tracked, Sign.ATTACH)
            if place in self._below:
                yield AncestorClosed(hierarchy, cgroup)

    def _of_file(self, place: Place, mask: int, name: str) -> Iterator[Touched]:
        tracked = self._owners.get(place)
        sign = _WRITES.get(name) if mask & _MODIFY else Sign.READ if name == "devices.list" else None
        if place[0] is _FREEZER and mask & _MODIFY:
            sign = Sign.FREEZE
        if tracked and sign:
            yield Touched(tracked, sign)
        if sign in (Sign.DENY, Sign.ALLOW):
            # A parent's denial reaches its children without an event of theirs.
            yield from (Touched(below, sign) for below in self.below(place) if below is not tracked)

    def close(self) -> None:
        self._inotify.close()


def _ancestors(cgroup: str) -> Iterator[str]:
    while cgroup != "/":
        cgroup = os.path.dirname(cgroup)
        yield cgroup
