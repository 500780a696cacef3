"""Listens to the observer. A refusal is logged for its container, and wakes a check. It grants nothing.

- Each container has its own allowance of notes. It is renewed ROUND after the first note, so a tenant that is
  refused without end costs a fixed amount of work, and cannot crowd out a neighbour.
- A process is noted once for each device in an epoch. An outage is one epoch, however long it lasts.
- If a note may be missing, the container's log says so, and a check at the end of the round makes up for it.
"""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from math import inf

from reconciler.base import clock, counters
from reconciler.base.errors import UnreadableError, reason
from reconciler.cgroup.observer import RING_NOTES, Note, Observer
from reconciler.cgroup.observer_program import ALLOWANCE
from reconciler.core.container import Container
from reconciler.core.devices import Driver
from reconciler.core.processes import AffectedProcess, Refusal
from reconciler.reconcile.state import TrackedContainer
from reconciler.sources import process
from reconciler.sources.host import Host

ROUND = 1.0

# The inventory does not know their majors, so we take them from the containers that have such devices.
_BY_CONTAINER = (Driver.TEGRA, Driver.INFINIBAND)

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Watch:
    tracked: TrackedContainer
    description: Container | None
    leaf: int  # the id of the cgroup that holds its processes
    pid_namespace: tuple[int, int]
    desired: object = None  # what it was to have when we last looked at the majors
    epoch: int = 0
    is_out: bool = False  # its last check left devices missing
    has_refused: bool = False  # one of its own devices, in this epoch
    notes: int = 0  # in this round
    timer: asyncio.TimerHandle | None = None


class RefusalListener:
    def __init__(self, host: Host, on_refusal: Callable[[TrackedContainer], None]) -> None:
        """`on_refusal` is called for a container that may have lost a device."""
        self.obstacle = "the daemon is starting"  # why no observer is attached, if none is
        self._host = host
        self._on_refusal = on_refusal
        self._observer: Observer | None = None
        self._watches: dict[int, _Watch] = {}  # by the id of the container's cgroup, which is its inode
        self._epochs = count(1)
        self._inventory: object = None
        self._majors: set[int] = set()
        self._other_majors: set[int] = set()

    def configure(self) -> None:
        """Attaches or detaches the observer, as the config and the daemon's role ask."""
        if self._observer and self._host.config.observer and not self._host.standing_by_for:
            return
        self.detach()
        obstacle = "this daemon is on standby" if self._host.standing_by_for else self._attach()
        if obstacle != self.obstacle:
            log.info(f"there is no observer, because {obstacle}" if obstacle else "the observer is attached")
        self.obstacle = obstacle

    def _attach(self) -> str:
        try:
            self._observer = Observer(self._host.config, self._host.hierarchies)
            self._observer.attach()
        except UnreadableError as error:
            self.detach()
            return str(error)
        asyncio.get_running_loop().add_reader(self._observer.fileno(), self._read)
        return ""

    def lacks(self, tracked: TrackedContainer) -> bool:
        """Whether the container has not been checked since the observer was attached."""
        return bool(self._observer) and tracked.cgroup.inode not in self._watches and _deserves_watch(tracked)

    def watch(self, tracked: TrackedContainer) -> None:
        """Call this before each check, so that no refusal after the filter was read is missed."""
        if not self._observer or not (tracked.cgroup.inode in self._watches or _deserves_watch(tracked)):
            return
        if self._inventory is not self._host.inventory:
            self._set_majors()
        watch, description = self._watches.get(tracked.cgroup.inode), tracked.state.description
        if watch and watch.tracked is tracked and (watch.description is description or not description):
            return
        place = self._place_of(tracked)
        if watch and watch.tracked is tracked and (watch.leaf, watch.pid_namespace) == place:
            watch.description = description
            return
        self.unwatch(watch.tracked if watch else tracked)
        watch = self._watches[tracked.cgroup.inode] = _Watch(tracked, description, *place)
        tracked.refusals.missed(inf)
        self._renew(watch)

    def _place_of(self, tracked: TrackedContainer) -> tuple[int, tuple[int, int]]:
        description, leaf = tracked.state.description, tracked.cgroup.inode
        if not description:
            return leaf, (0, 0)
        if description.subgroup:
            with suppress(OSError):
                directory = self._host.hierarchies[0].directory(tracked.cgroup.path)
                leaf = os.stat(f"{directory}/{description.subgroup}").st_ino
        first = description.init.pid if description.init else "self"
        return leaf, process.pid_namespace(self._host.config.paths.proc, first)

    def _set_majors(self) -> None:
        assert self._observer
        self._inventory = inventory = self._host.inventory
        majors = {*inventory.majors.values(), *self._other_majors}
        for major in majors ^ self._majors:
            self._observer.set_major(major, is_gpus=major in majors)
        self._majors = majors

    def after_check(self, tracked: TrackedContainer, *, was_denied: bool) -> None:
        """Brings the container's log up to date, and begins a new epoch if an outage has ended."""
        if self.lacks(tracked):
            self.watch(tracked)
        if not (watch := self._watches.get(tracked.cgroup.inode)):
            return
        self._read()
        state, was_out = tracked.state, watch.is_out or was_denied
        watch.is_out = bool(state.status and state.status.missing)
        if watch.has_refused and was_out and not watch.is_out:
            self._renew(watch)
        if watch.desired is not state.desired:
            watch.desired = state.desired
            self._other_majors |= {
                each.major for each in state.desired.needed if each.driver in _BY_CONTAINER
            }
            self._set_majors()

    def await_open(self, tracked: TrackedContainer, stuck: AffectedProcess) -> None:
        """Call this every few seconds, because all containers share the observer's memory of verdicts."""
        if self._observer:
            for each in tracked.refusals.still_refused(stuck):
                self._observer.await_open(each.kernel_pid, *each.device)

    def _read(self) -> None:
        assert self._observer
        notes = self._observer.notes()
        for note in notes:
            if watch := self._watches.get(note.watched):
                self._take(watch, note)
        if len(notes) >= RING_NOTES - 1:  # it was full, so anybody's notes may have been dropped
            for watch in self._watches.values():
                self._end_round(watch)

    def _take(self, watch: _Watch, note: Note) -> None:
        tracked, number = watch.tracked, (note.major, note.minor)
        watch.notes += 1
        if watch.notes >= ALLOWANCE:
            tracked.refusals.missed(inf)
        watch.timer = watch.timer or asyncio.get_running_loop().call_later(ROUND, self._on_timer, watch)
        child = 0 if note.cgroup in (note.watched, watch.leaf) else note.cgroup
        refusal = Refusal(note.at, number, note.pid, note.container_pid, note.command, child, note.kernel_pid)
        if not note.is_refusal:
            tracked.refusals.allow(refusal)
            return
        counters.REFUSALS.inc()
        state = tracked.state
        is_own = not state.status or any(device.pair == number for device in state.desired.needed)
        tracked.refusals.add(refusal, is_own_device=is_own)
        watch.has_refused |= is_own
        if is_own and not watch.is_out:
            self._on_refusal(tracked)

    def _on_timer(self, watch: _Watch) -> None:
        self._read()
        self._end_round(watch)

    def _end_round(self, watch: _Watch) -> None:
        has_refused = watch.has_refused
        if self._renew(watch) or has_refused:
            self._on_refusal(watch.tracked)

    def _renew(self, watch: _Watch) -> int:
        """Returns how many notes were dropped in the last round."""
        assert self._observer
        if watch.timer:
            watch.timer.cancel()
        watch.notes, watch.timer, refusals = 0, None, watch.tracked.refusals
        if not watch.is_out:
            watch.epoch, watch.has_refused = next(self._epochs) % 2**32, False
        try:
            dropped = self._observer.watch(watch.tracked.cgroup.inode, watch.epoch, watch.pid_namespace)
        except OSError as error:
            log.debug("the observer cannot watch it: %s", reason(error), extra=watch.tracked.state.log_fields)
            refusals.missed(inf)
            return 0
        counters.DROPPED_REFUSALS.inc(dropped)
        if dropped or refusals.complete_since == inf:
            refusals.complete_since = clock.since_boot()
        return dropped

    def unwatch(self, tracked: TrackedContainer) -> None:
        watch = self._watches.get(tracked.cgroup.inode)
        if self._observer and watch and watch.tracked is tracked:
            self._read()
            del self._watches[tracked.cgroup.inode]
            if watch.timer:
                watch.timer.cancel()
            counters.DROPPED_REFUSALS.inc(self._observer.unwatch(tracked.cgroup.inode))

    def detach(self) -> None:
        """An outage that goes on from here is no longer observed."""
        for tracked in [watch.tracked for watch in self._watches.values()]:
            self.unwatch(tracked)
            tracked.refusals.missed(inf)
        if self._observer:
            asyncio.get_running_loop().remove_reader(self._observer.fileno())
            self._observer.close()
        self._observer, self._inventory, self._majors = None, None, set()


def _deserves_watch(tracked: TrackedContainer) -> bool:
    """A tenant can give its own cgroups the names of containers, which must earn it no more allowances."""
    return tracked.state.is_guarded or not (tracked.cgroup.nested or tracked.cgroup.user)
