"""Decides when each container is checked, for the daemon and for `once`. No check starts anywhere else.

- A container is watched before its filter is read, so that no change is missed. One that turns out to need a
  watch is read again at once.
- It is described first, if that is due. Only a check that is not urgent verifies the description.
- On v1 a check waits for the `WriterGate`. If an old runc may be at work, it waits for that process too.
- A check runs on the event loop, unless the filter is large or the check has to search for runc's process.
- The `RepairPacer` delays the next repair after a failure, and during a fight.
- Every check that leaves something open sets the timer for the next one. So nothing depends on the sweep.
"""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import NamedTuple

from reconciler.base import counters
from reconciler.base.errors import GoneError, reason
from reconciler.base.health import Health
from reconciler.cgroup.directory import Hierarchy
from reconciler.daemon.queue import Priority, RemainingWork, WorkQueue
from reconciler.reconcile import updates
from reconciler.reconcile.engine import Engine, Order
from reconciler.reconcile.judging import Writes
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.state import TrackedContainer
from reconciler.triggers.cgroups import AncestorClosed, CgroupListener, Event, Touched, TreeChanged
from reconciler.triggers.pacing import Phase, RepairPacer, Sign, WriterGate
from reconciler.triggers.rules import RuleListener

START_POLL = (0.01, 1.0)  # the shortest and longest wait for a container to start
SETTLE = 0.05
SETTLE_TRIES = 8  # how often `settle` lets a check come to nothing
SETTLE_POLL = 0.002
# Mounts and device nodes raise no event. A tool changes them just before or after the rule, so we look again
# this many seconds later, and go on while a new rule still has no node.
FOLLOW_UPS = (0.25, 1.25)
LATE_FOLLOW_UPS = (*FOLLOW_UPS, 2, 3, 4, 6, 8, 11, 15, 20, 30, 45)
# A tenant can make any number of child cgroups, and watches are scarce. The sweep covers the others.
MAX_WATCHED_CHILDREN = 64

_MAY_DENY = (Sign.ATTACH, Sign.DENY)
_WRITES = (Sign.DENY, Sign.ALLOW)

log = logging.getLogger(__name__)


class _Change(NamedTuple):
    """A cgroup event as a queue key. Without `kind`, events of different types would be equal as tuples."""

    kind: type
    event: TreeChanged | AncestorClosed


@dataclass(slots=True)
class _Pacing:
    places: object  # `TrackedContainer.places`, which is replaced when the cgroups are reopened
    gate: WriterGate | None
    is_watched: bool = False
    pacer: RepairPacer = field(default_factory=RepairPacer)
    is_held: bool = False  # by the gate, with a timer to ask it again
    was_written: bool = False  # its v1 list was written since the last check
    touched_at: float | None = None  # the first sign of a loss since the last check
    children: tuple[str, ...] = ()  # the v1 child cgroups that are watched
    has_child_changed: bool = False  # one may have been made anew under a watched name
    changed_at: float = -inf  # the follow-ups count from here


class _CheckStart(NamedTuple):
    """The conditions at the start of one check."""

    pacing: _Pacing | None
    now: float
    is_slow: bool
    write: bool
    touched_at: float | None = None
    writes: Writes = Writes()
    refilled_at: float = -inf


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        inotify: Health,
        on_check: Callable[[TrackedContainer, Outcome], None],
        *,
        write: bool = True,
        before_check: Callable[[TrackedContainer], None] = lambda tracked: None,
        on_missed_events: Callable[[], None] = lambda: None,
        on_unnamed: Callable[[], None] = lambda: None,
    ) -> None:
        """Without `write` it only surveys. It can then delay no repair, and so uses no thread.

        `on_missed_events` is called when events were or will be missed, and `on_unnamed` for a new cgroup
        whose name has no container id.
        """
        self._engine = engine
        self._registry = engine.registry
        self._before_check = before_check
        self._on_check = on_check
        self._write = write
        self._on_missed_events = on_missed_events
        self._on_unnamed = on_unnamed
        self._queue = WorkQueue[TrackedContainer | _Change](self._work, self._on_failure)
        self._pacings: dict[TrackedContainer, _Pacing] = {}
        self._settling: dict[TrackedContainer, int] = {}  # with the tries that each has left
        self._was_batch_useful = False
        host = engine.host
        self.listener = CgroupListener(
            host.config.paths.cgroup, inotify, self._on_event, self._on_batch, on_missed_events
        )
        self._rules = RuleListener(host.hierarchies[0], engine.filters.descriptor_budget // 2, self.request)

    def request(self, tracked: TrackedContainer, priority: Priority = Priority.NORMAL) -> None:
        if tracked in self._registry:
            self._queue.add(tracked, priority)

    async def check_all(self, containers: Iterable[TrackedContainer]) -> None:
        await self._queue.run_all(containers)

    async def settle(self, containers: Iterable[TrackedContainer]) -> None:
        """Like `check_all`, but also waits for the checks that were held back or came to nothing."""
        self._settling = dict.fromkeys(containers, SETTLE_TRIES)
        await self._queue.run_all(list(self._settling))
        while any(tracked in self._registry for tracked in self._settling):  # noqa: ASYNC110 - it is brief
            await asyncio.sleep(SETTLE_POLL)

    def _note_settling(self, tracked: TrackedContainer, outcome: Outcome) -> None:
        check = tracked.state.check
        is_pending = outcome.unsettled and check.unfinished  # `judging` ends that within seconds
        if tracked in self._settling and not is_pending:
            self._settling[tracked] -= 1
            if not (self._settling[tracked] and (outcome.unsettled or check.needs_description)):
                del self._settling[tracked]

    def forget(self, tracked: TrackedContainer) -> None:
        self._unwatch(tracked)
        self._rules.unwatch(tracked)
        self._queue.forget(tracked)

    def is_quiet(self, tracked: TrackedContainer) -> bool:
        """Whether no program has rewritten the container's v1 list recently."""
        pacing = self._pacings.get(tracked)
        if not pacing or not pacing.gate:
            return True
        self._drain()
        return pacing.gate.is_idle(time.monotonic())

    async def finish(self) -> None:
        """Lets the checks that have begun end, so that no repair goes unreported, and then closes."""
        try:
            await self._queue.drain()
        finally:
            self.close()

    def close(self) -> None:
        self._queue.close()
        self.listener.close()
        self._rules.close()
        self._pacings.clear()

    def _on_event(self, event: Event, now: float) -> None:
        if isinstance(event, Touched):
            self._on_touch(event.tracked, event.sign, now)
        elif isinstance(event, TreeChanged | AncestorClosed):
            self._was_batch_useful |= isinstance(event, TreeChanged)
            self._queue.put(_Change(type(event), event), Priority.NORMAL)
        else:
            counters.OVERFLOWS.inc()
            for pacing in self._pacings.values():
                if pacing.gate:
                    pacing.gate.missed_events(now)
            self._on_missed_events()

    def _on_touch(self, tracked: TrackedContainer, sign: Sign, now: float) -> None:
        pacing = self._pacings[tracked]
        if sign is Sign.CHILD:
            pacing.has_child_changed = True
            self._queue.put(tracked, Priority.NORMAL)
            return
        if pacing.touched_at is None and sign in _MAY_DENY:
            pacing.touched_at = now
        if pacing.gate:
            pacing.gate.see(sign, now)
        if sign in _WRITES:
            pacing.was_written = True
            if pacing.gate and pacing.gate.awaits_read_back and pacing.is_held:
                return  # to look at each denial would only take the CPU from runc
        elif sign is not Sign.ATTACH and not pacing.is_held:
            return  # what runc reads matters only to a repair that is waiting
        self._queue.put(tracked, Priority.URGENT)

    def _drain(self) -> None:
        self.listener.drain()
        self._queue.wake()

    def _on_batch(self) -> bool:
        self._queue.run_urgent()
        was_useful, self._was_batch_useful = self._was_batch_useful, False
        return was_useful

    def _work(self, item: TrackedContainer | _Change, priority: Priority) -> RemainingWork:
        if isinstance(item, TrackedContainer):
            if item not in self._registry:
                return None
            if self._engine.descriptions.is_due(item, verify=self._write and priority != Priority.URGENT):
                return self._check_after(item, partial(self._engine.describe, [item]))
            return self._check(item)
        if isinstance(item.event, TreeChanged):
            self._rescan(*item.event)
        else:
            for tracked in self.listener.affected_by(item.event):
                self._on_touch(tracked, Sign.ATTACH, time.monotonic())
            self._queue.wake()
        return None

    def _on_failure(self, item: TrackedContainer | _Change, error: Exception) -> None:
        counters.FAILURES.inc()
        if not isinstance(item, TrackedContainer):
            log.error(
                "cannot process a change in the cgroup tree: %s",
                reason(error),
                extra={"cgroup": item.event.cgroup},
            )
        elif item in self._registry:
            self._engine.mark_failed(item, error)
            self._settling.pop(item, None)
            self._on_check(item, Outcome())

    def _rescan(self, hierarchy: Hierarchy, cgroup: str) -> None:
        for tracked in self._registry.rescan(hierarchy, cgroup):
            if tracked.places and all(own != hierarchy for own, _ in tracked.places):
                tracked.close()  # on a hybrid host, its cgroup in the other hierarchy appeared later
            self.request(tracked)
        known = self._registry.at(cgroup)
        if (not known or known.cgroup.bundle or known.cgroup.manager) and os.path.isdir(
            hierarchy.directory(cgroup)
        ):
            self._on_unnamed()

    def _check(self, tracked: TrackedContainer, *, has_waited: bool = False) -> RemainingWork:
        """`has_waited` says that it has just waited for a runc update."""
        if tracked not in self._registry:
            return None
        engine = self._engine
        if engine.filters.is_lent(tracked):
            return self._check_after(tracked, partial(engine.filters.wait_until_free, tracked))
        self._before_check(tracked)
        pacing = self._watch(tracked)
        if not pacing:
            self._watch_for_rules(tracked)
        elif not self._is_due(tracked, pacing):
            return None
        gate = pacing and pacing.gate
        guard = updates.guard_of(engine.host, tracked.state) if gate else None
        was_denied = bool(pacing and pacing.touched_at is not None)
        if guard and gate and gate.is_in_doubt and was_denied and not has_waited:
            return self._check_after_update(tracked, guard)
        start = self._begin_check(tracked, pacing)
        if start.is_slow or (guard and has_waited and not self._rules_out_update(tracked)):
            return self._check_in_thread(tracked, start, guard, has_waited=has_waited)
        by_events = guard and guard._replace(is_ruled_out=partial(self._rules_out_update, tracked))
        outcome = engine.check(tracked, Order(start.write, by_events, start.writes))
        return self._go_on(tracked, start, outcome, None if has_waited else guard)

    async def _check_in_thread(
        self,
        tracked: TrackedContainer,
        start: _CheckStart,
        guard: updates.UpdateGuard | None,
        *,
        has_waited: bool,
    ) -> None:
        outcome = await self._engine.check_in_thread(tracked, Order(start.write, guard, start.writes))
        if tracked in self._registry and self._engine.is_outdated(tracked):
            self.request(tracked)
        if remaining := self._go_on(tracked, start, outcome, None if has_waited else guard):
            await remaining

    def _go_on(
        self,
        tracked: TrackedContainer,
        start: _CheckStart,
        outcome: Outcome,
        guard: updates.UpdateGuard | None,
    ) -> RemainingWork:
        """A check that came to nothing may have met a runc update, whose end is the next chance."""
        if self._follow_up(tracked, start, outcome):
            return self._check(tracked)
        if guard and outcome.unsettled and (start.is_slow or not self._rules_out_update(tracked)):
            return self._check_after_update(tracked, guard)
        return None

    async def _check_after(self, tracked: TrackedContainer, wait: Callable[[], Awaitable[None]]) -> None:
        await wait()
        if remaining := self._check(tracked):
            await remaining

    async def _check_after_update(self, tracked: TrackedContainer, guard: updates.UpdateGuard) -> None:
        pacing, began = self._pacings.get(tracked), time.monotonic()
        was_running = await guard.wait()
        if pacing and pacing.gate:
            pacing.gate.searched(began, found_update=was_running)
        if tracked.state.check.needs_description:
            await self._engine.describe([tracked])
        if remaining := self._check(tracked, has_waited=True):
            await remaining

    def _rules_out_update(self, tracked: TrackedContainer) -> bool:
        """Whether every event until now shows that no runc update is under way."""
        self._drain()
        pacing = self._pacings.get(tracked)
        return bool(pacing and pacing.is_watched and pacing.gate and not pacing.gate.is_in_doubt)

    def _is_due(self, tracked: TrackedContainer, pacing: _Pacing) -> bool:
        """If the check has to wait, it is queued for later."""
        if gate := pacing.gate:
            unit, cgroup = tracked.state.unit, tracked.cgroup
            gate.may_read_back = updates.may_read_back(self._engine.host, tracked.state)
            # The rest of the rewrite may restore the devices, or give a configured cgroup different ones.
            gate.needs_silence = bool(unit.protected or unit.revision < 0 or cgroup.rule or cgroup.manager)
            if gate.needs_silence:
                self._drain()  # as late as possible, since the writer may have gone on
        now, pacer = time.monotonic(), pacing.pacer
        # Whether a pending denial counts depends on what wrote next, so all of those events must be in.
        silence = SETTLE if (pending := tracked.state.check.unfinished) and pending.access else 0
        moment = gate.opens_at(now, silence) if gate else now
        pacing.is_held = moment > now
        is_retry = pacer.phase == Phase.FAILING and pacing.touched_at is None
        if is_retry and not self._engine.is_outdated(tracked):
            moment = max(moment, pacer.not_before)
        if moment > now:
            self._queue.add_at(tracked, moment, Priority.URGENT)
        return moment <= now

    def _begin_check(self, tracked: TrackedContainer, pacing: _Pacing | None) -> _CheckStart:
        now, status = time.monotonic(), tracked.state.status
        is_slow = self._write and bool(tracked.state.description) and self._engine.filters.is_slow(tracked)
        if not pacing:
            return _CheckStart(None, now, is_slow, self._write)
        if pacing.was_written and tracked.filter:
            tracked.filter.was_written()
        touched_at = pacing.touched_at
        is_rewrite = touched_at is not None and (not pacing.gate or pacing.gate.saw_rewrite)
        writes = Writes(pacing.was_written, is_rewrite, is_denial=touched_at is not None and not is_rewrite)
        pacing.touched_at, pacing.was_written = None, False
        write = self._write and pacing.pacer.may_write(now, is_loss_known=not status or status.is_denied)
        refilled_at = pacing.gate.refilled_at if pacing.gate else -inf
        return _CheckStart(pacing, now, is_slow, write, touched_at, writes, refilled_at)

    def _follow_up(self, tracked: TrackedContainer, start: _CheckStart, outcome: Outcome) -> bool:
        """Reports the outcome, and schedules the next check. Returns whether that check must run now."""
        if tracked not in self._registry:
            return False
        state, now = tracked.state, start.now
        if start.pacing and state.status:
            self._pace(tracked, start.pacing, start, outcome)
        # A container that seems to have no GPUs may have been read before NVIDIA's hook ran.
        if (not state.is_described or state.lacks_requested_gpus) and self._registry.may_yet_start(tracked):
            pause = min(max((now - tracked.found_at) / 4, START_POLL[0]), START_POLL[1])
            self._queue.add_at(tracked, now + pause, Priority.NORMAL)
        if outcome.unsettled:
            self._queue.add_at(tracked, now + SETTLE, Priority.URGENT)
        if state.check.needs_description:
            self.request(tracked)
        if pacing := self._pacings.get(tracked):
            self._watch_children(tracked, pacing)
            if state.check.needs_description or (outcome.tried and state.check.evidence.access.mounted):
                pacing.changed_at = now
            delays = LATE_FOLLOW_UPS if state.check.evidence.access.added else FOLLOW_UPS
            if delay := next((each for each in delays if pacing.changed_at + each > now), 0):
                self._queue.add_at(tracked, pacing.changed_at + delay, Priority.NORMAL)
        self._on_check(
            tracked,
            outcome._replace(
                touched_at=start.touched_at, was_written=start.writes.to_list, refilled_at=start.refilled_at
            ),
        )
        self._note_settling(tracked, outcome)
        return not start.pacing and self._watch(tracked) is not None

    def _pace(self, tracked: TrackedContainer, pacing: _Pacing, start: _CheckStart, outcome: Outcome) -> None:
        pacer, now, status = pacing.pacer, start.now, tracked.state.status
        is_missing = bool(status and status.is_denied)
        if outcome.lost:
            pacer.lost(now if start.touched_at is None else start.touched_at)
        if outcome.overtaken:
            pacer.repaired(now)
            pacer.lost(now)
        elif outcome.tried and is_missing:
            pacer.failed(now)
        elif outcome.tried:
            pacer.repaired(time.monotonic())
            self.listener.note_repair()
        elif not is_missing:
            pacer.holds(now)
        self._was_batch_useful |= outcome.tried

        if is_missing and self._write and not self._engine.host.config.dry_run and not tracked.state.awaits:
            pause = 0 if outcome.overtaken or not outcome.unsettled else SETTLE
            self._queue.add_at(tracked, max(pacer.not_before, now + pause), Priority.URGENT)
        elif start.touched_at is not None and not pacing.gate:
            # systemd closes its old program after the last event.
            self._queue.add_at(tracked, now + SETTLE, Priority.URGENT)
        elif pacer.fighting:
            self._queue.add_at(tracked, now + 1.1 * RepairPacer.PEACE, Priority.NORMAL)
        if pacer.fighting != tracked.state.fighting:
            counters.FIGHTS.inc(pacer.fighting)
            tracked.state = tracked.state._replace(fighting=pacer.fighting)

    def _watch(self, tracked: TrackedContainer) -> _Pacing | None:
        """Watches the container, if it needs that."""
        pacing = self._pacings.get(tracked)
        if not (self._write or pacing or tracked.state.check.unfinished):
            return None
        if not (pacing and pacing.is_watched and pacing.places is tracked.places):
            with suppress(GoneError, OSError):  # the check that follows reports these
                self._engine.filters.hold(tracked)
            if not tracked.places:
                self._unwatch(tracked)
                return None
            if not pacing or pacing.places is not tracked.places:
                has_list = any(hierarchy.version == 1 for hierarchy, _ in tracked.places)
                gate, changed_at = WriterGate() if has_list else None, pacing.changed_at if pacing else -inf
                pacing = self._pacings[tracked] = _Pacing(tracked.places, gate, changed_at=changed_at)
                self._rules.unwatch(tracked)
            pacing.is_watched, pacing.children = self.listener.watch(tracked), ()
        return pacing

    def _watch_for_rules(self, tracked: TrackedContainer) -> None:
        """Any other running container may yet be lent a GPU."""
        description = tracked.state.description
        if not description or not description.has_bundle or description.sandbox:
            self._rules.unwatch(tracked)
        elif self._write and self._engine.host.inventory.loaded:
            self._rules.watch(tracked, f"{tracked.cgroup.path}/{description.subgroup}".rstrip("/"))

    def _watch_children(self, tracked: TrackedContainer, pacing: _Pacing) -> None:
        """A loss erases what a v1 child had, so we must see each change to its list as it happens."""
        children = tracked.state.check.child_cgroups[:MAX_WATCHED_CHILDREN]
        if tracked.places and (pacing.has_child_changed or children != pacing.children):
            self.listener.watch_children(tracked, children)
            pacing.children, pacing.has_child_changed = children, False
            self.request(tracked)  # a child may have been written before its watch was added

    def _unwatch(self, tracked: TrackedContainer) -> None:
        if self._pacings.pop(tracked, None):
            self.listener.unwatch(tracked)
