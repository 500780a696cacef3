"""inotify on the cgroup tree.

Neither `devices.list` nor a BPF attach raises an event, so we watch what does:

- v1: writes to `devices.deny` and `devices.allow`, on the container, its ancestors and its children; and
  other processes' reads of `devices.list` and opens of `freezer.state`, which show that runc is at work.
- v2: the attacher closing the cgroup's directory. That is watched from the parent, where it is not mixed
  with every read of the container's statistics. Its ancestors are watched in the same way.
"""

import errno
import fcntl
import os
import re
import struct
import sys
import termios
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from io import FileIO
from typing import NamedTuple

from inotify_simple import INotify, flags

from reconciler.base.errors import reason
from reconciler.cgroup import shield
from reconciler.cgroup.hierarchy import Hierarchy
from reconciler.reconcile.tracked import Tracked
from reconciler.triggers.pacing import Sign

_CREATED_OR_REMOVED = int(flags.CREATE | flags.DELETE)
_MODIFY, _CLOSE_NOWRITE, _ISDIR = int(flags.MODIFY), int(flags.CLOSE_NOWRITE), int(flags.ISDIR)
_OPEN = int(flags.OPEN)
_OVERFLOW, _DELETE, _MASK_ADD = int(flags.Q_OVERFLOW), int(flags.DELETE), int(flags.MASK_ADD)
_READ_SIZE = 16384
_HEADER = struct.Struct("iIII")  # struct inotify_event: wd, mask, cookie, len
_LONGEST_EVENT = 2 * _HEADER.size + 256  # with a padded name of NAME_MAX bytes
_ENCODING = sys.getfilesystemencoding()
_FREEZER = Hierarchy(0, "")


class Touched(NamedTuple):
    tracked: Tracked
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
Place = tuple[Hierarchy, str]
_LIMIT = re.compile(rb"\.(max|low|weight|cpus|mems)\b")  # in the names of the v2 files that set a limit
_WRITES = {b"devices.deny": Sign.DENY, b"devices.allow": Sign.ALLOW}


class CgroupWatcher:
    def __init__(self, mount: str) -> None:
        """Raises OSError if an inotify instance cannot be created."""
        self._mount = mount
        self._inotify = INotify(nonblocking=True)
        self._places: dict[int, Place] = {}
        self._watches: dict[Place, int] = {}
        self._owners: dict[Place, Tracked] = {}
        self._below: dict[Place, set[Tracked]] = {}  # the watched containers under each ancestor
        self._inside: dict[Place, Tracked] = {}  # the container of each watched v1 child cgroup
        self._owned: dict[Tracked, list[Place]] = {}  # each container's keys in those three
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
                mask = _MODIFY | _CLOSE_NOWRITE | _CREATED_OR_REMOVED
                done &= self._add((hierarchy, cgroup), hierarchy.directory(cgroup), mask)
                if self._add((_FREEZER, cgroup), f"{self._mount}/freezer{cgroup}/freezer.state", _OPEN):
                    self._owners[_FREEZER, cgroup] = tracked
                    owned.append((_FREEZER, cgroup))
            elif not (tracked.state.description and tracked.state.description.oci_runtime == "runc"):
                # From 1.28 crun attaches through O_PATH, with no event. It writes the limits next.
                done &= self._add((hierarchy, cgroup), hierarchy.directory(cgroup), _MODIFY)
        return done

    def watch_children(self, tracked: Tracked, cgroups: Sequence[str]) -> None:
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

    def unwatch(self, tracked: Tracked) -> None:
        for place in self._owned.pop(tracked, ()):
            for holders in (self._owners, self._inside):
                if holders.get(place) is tracked:
                    del holders[place]
            if below := self._below.get(place):
                below.discard(tracked)
                if not below:
                    del self._below[place]
            self._release(place)

    def below(self, place: Place) -> Set[Tracked]:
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
        """Parses the events directly, because the library's parser would make an outage a tenth longer."""
        data = FileIO.read(self._inotify, _READ_SIZE) or b""
        if len(data) > _READ_SIZE - _LONGEST_EVENT:  # an update is ruled out only if every event was read
            (queued,) = struct.unpack("i", fcntl.ioctl(self._inotify, termios.FIONREAD, bytes(4)))
            data += FileIO.read(self._inotify, queued) or b""
        events: list[Event] = []
        end = 0
        while end < len(data):
            descriptor, mask, _, size = _HEADER.unpack_from(data, end)
            end += _HEADER.size + size
            name = data[end - size : end].rstrip(b"\0")
            if mask & _OVERFLOW:
                self._is_tree_current, self._has_overflowed = False, True
                events.append(Overflowed())
            elif place := self._places.get(descriptor):
                hierarchy, _ = place
                if mask & _ISDIR:
                    if name:
                        self._add_directory_events(
                            place, mask, name.decode(_ENCODING, "surrogateescape"), events
                        )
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
            if tracked and hierarchy.version == 1 and not shield.is_shield(name):
                events.append(Touched(tracked, Sign.CHILD))
        elif hierarchy.version == 2:
            if tracked := self._owners.get(place):
                events.append(Touched(tracked, Sign.ATTACH))
            if place in self._below:
                events.append(AncestorClosed(hierarchy, cgroup))

    def _add_file_events(self, place: Place, mask: int, name: bytes, events: list[Event]) -> None:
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
        elif name == b"devices.list":
            events.append(Touched(tracked, Sign.READ))

    def close(self) -> None:
        self._inotify.close()


def _ancestors(cgroup: str) -> Iterator[str]:
    while cgroup != "/":
        cgroup = os.path.dirname(cgroup)
        yield cgroup
