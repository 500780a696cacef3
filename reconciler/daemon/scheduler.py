"""Processes the work queue: describes a container, waits for a safe moment, reconciles it, and follows up."""

import logging
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import NamedTuple

from reconciler.base.errors import GoneError, reason
from reconciler.cgroup.hierarchy import Hierarchy
from reconciler.daemon.queue import Priority, RemainingWork, WorkQueue
from reconciler.reconcile import updates
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.judging import NO_WRITES, Writes
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.tracked import Tracked
from reconciler.triggers.cgroups import AncestorClosed, Event, Touched, TreeChanged
from reconciler.triggers.listener import CgroupListener
from reconciler.triggers.pacing import Backoff, Phase, Sign, WriterGate
from reconciler.triggers.rules import RuleListener

START_POLL = (0.01, 1.0)  # the shortest and longest wait for a container to start
SETTLE = 0.05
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
    places: object  # `Tracked.places`, which is replaced when the cgroups are reopened
    gate: WriterGate | None
    is_watched: bool = False
    backoff: Backoff = field(default_factory=Backoff)
    guard: updates.UpdateGuard | None = None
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
    writes: Writes = NO_WRITES


class Scheduler:
    def __init__(
        self, engine: Engine, counts: Counter[str], on_look: Callable[[Tracked, Outcome], None]
    ) -> None:
        self.on_missed_events: Callable[[], None] = lambda: None  # called when events were or will be missed
        self.on_write: Callable[[Tracked], None] = lambda tracked: None  # called when its v1 list was written
        self.on_unnamed: Callable[[], None] = lambda: None  # a new cgroup's name has no container id
        self._engine = engine
        self._registry = engine.registry
        self._counts = counts
        self._on_checked = on_look
        self._queue = WorkQueue[Tracked | _Change](self._work, self._on_failure)
        self._pacings: dict[Tracked, _Pacing] = {}
        self._was_batch_useful = False
        host = engine.host
        self._listener = CgroupListener(
            host.config.paths.cgroup, host.health["inotify"], self._on_event, self._on_batch
        )
        self._rules = RuleListener(host.hierarchies[0], engine.filters.descriptor_budget // 2, self.request)
        self._listener.on_missed_events = lambda: self.on_missed_events()
        self._registry.on_enter = self._listener.enter

    def start_scan(self) -> None:
        self._listener.start_scan()

    def finish_scan(self) -> None:
        self._listener.finish_scan()

    def request(self, tracked: Tracked, priority: Priority = Priority.NORMAL) -> None:
        if tracked in self._registry:
            self._queue.add(tracked, priority)

    async def check_all(self, containers: Iterable[Tracked]) -> None:
        await self._queue.run_all(containers)

    def note_unit(self, tracked: Tracked) -> None:
        """Passes what is now known about the container's runtime and unit to its `WriterGate`."""
        pacing, state = self._pacings.get(tracked), tracked.state
        if pacing and pacing.gate:
            pacing.guard = updates.guard_of(self._engine.host, state)
            pacing.gate.may_read_back = bool(pacing.guard)
            # The rest of the rewrite may restore the devices, or give a configured cgroup different ones.
            has_owner = bool(state.site.rule or state.site.manager)
            pacing.gate.needs_silence = bool(state.unit.protected or state.unit.revision < 0 or has_owner)

    def forget(self, tracked: Tracked) -> None:
        self._unwatch(tracked)
        self._rules.unwatch(tracked)
        self._queue.forget(tracked)

    def is_quiet(self, tracked: Tracked) -> bool:
        """Whether no program has rewritten the container's v1 list recently."""
        pacing = self._pacings.get(tracked)
        if not pacing or not pacing.gate:
            return True
        self._drain()
        return pacing.gate.is_idle(time.monotonic())

    def close(self) -> None:
        self._queue.close()
        self._listener.close()
        self._rules.close()
        self._pacings.clear()

    def _on_event(self, event: Event, now: float) -> None:
        if isinstance(event, Touched):
            self._on_touch(event.tracked, event.sign, now)
        elif isinstance(event, TreeChanged | AncestorClosed):
            self._was_batch_useful |= isinstance(event, TreeChanged)
            self._queue.put(_Change(type(event), event), Priority.NORMAL)
        else:
            self._counts["overflows"] += 1
            for pacing in self._pacings.values():
                if pacing.gate:
                    pacing.gate.missed_events(now)
            self.on_missed_events()

    def _on_touch(self, tracked: Tracked, sign: Sign, now: float) -> None:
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
        self._listener.drain()
        self._queue.wake()

    def _on_batch(self) -> bool:
        self._queue.run_urgent()
        was_useful, self._was_batch_useful = self._was_batch_useful, False
        return was_useful

    def _work(self, item: Tracked | _Change, priority: Priority) -> RemainingWork:
        if isinstance(item, Tracked):
            if item not in self._registry:
                return None
            if self._engine.needs_description(item, verify=priority != Priority.URGENT):
                return self._check_after(item, partial(self._engine.describe, [item]))
            return self._check(item)
        if isinstance(item.event, TreeChanged):
            self._rescan(*item.event)
        else:
            for tracked in self._listener.affected_by(item.event):
                self._on_touch(tracked, Sign.ATTACH, time.monotonic())
            self._queue.wake()
        return None

    def _on_failure(self, item: Tracked | _Change, error: Exception) -> None:
        self._counts["failures"] += 1
        if not isinstance(item, Tracked):
            log.error(
                "cannot process a change in the cgroup tree: %s",
                reason(error),
                extra={"cgroup": item.event.cgroup},
            )
        elif item in self._registry:
            self._engine.mark_failed(item, error)
            self._on_checked(item, Outcome())

    def _rescan(self, hierarchy: Hierarchy, cgroup: str) -> None:
        for tracked in self._registry.rescan(hierarchy, cgroup):
            if tracked.places and all(own != hierarchy for own, _ in tracked.places):
                tracked.close()  # on a hybrid host, its cgroup in the other hierarchy appeared later
            self.request(tracked)
        known = self._registry.at(cgroup)
        if (not known or known.site.bundle or known.site.manager) and os.path.isdir(
            hierarchy.directory(cgroup)
        ):
            self.on_unnamed()

    def _check(self, tracked: Tracked, *, has_waited: bool = False) -> RemainingWork:
        """`has_waited` says that it has just waited for a runc update."""
        if tracked not in self._registry:
            return None
        engine = self._engine
        if engine.filters.is_lent(tracked):
            return self._check_after(tracked, partial(engine.filters.wait_until_free, tracked))
        pacing = self._watch(tracked)
        if not pacing:
            self._watch_for_rules(tracked)
        elif not self._is_due(tracked, pacing):
            return None
        guard, gate = (pacing.guard, pacing.gate) if pacing else (None, None)
        was_denied = bool(pacing and pacing.touched_at is not None)
        if guard and gate and gate.is_in_doubt and was_denied and not has_waited:
            return self._check_after_update(tracked, guard)
        start = self._begin_check(tracked, pacing)
        if start.is_slow or (guard and has_waited and not self._rules_out_update(tracked)):
            return self._check_in_thread(tracked, start, guard, has_waited=has_waited)
        by_events = guard and guard._replace(is_ruled_out=partial(self._rules_out_update, tracked))
        outcome = engine.reconcile(tracked, write=start.write, guard=by_events, writes=start.writes)
        return self._go_on(tracked, start, outcome, None if has_waited else guard)

    async def _check_in_thread(
        self, tracked: Tracked, start: _CheckStart, guard: updates.UpdateGuard | None, *, has_waited: bool
    ) -> None:
        outcome = await self._engine.reconcile_in_thread(
            tracked, write=start.write, guard=guard, writes=start.writes
        )
        if tracked in self._registry and self._engine.is_outdated(tracked):
            self.request(tracked)
        if remaining := self._go_on(tracked, start, outcome, None if has_waited else guard):
            await remaining

    def _go_on(
        self, tracked: Tracked, start: _CheckStart, outcome: Outcome, guard: updates.UpdateGuard | None
    ) -> RemainingWork:
        """A check that came to nothing may have met a runc update, whose end is the next chance."""
        if self._follow_up(tracked, start, outcome):
            return self._check(tracked)
        if guard and outcome.unsettled and (start.is_slow or not self._rules_out_update(tracked)):
            return self._check_after_update(tracked, guard)
        return None

    async def _check_after(self, tracked: Tracked, wait: Callable[[], Awaitable[None]]) -> None:
        await wait()
        if remaining := self._check(tracked):
            await remaining

    async def _check_after_update(self, tracked: Tracked, guard: updates.UpdateGuard) -> None:
        pacing, began = self._pacings.get(tracked), time.monotonic()
        was_running = await guard.wait()
        if pacing and pacing.gate:
            pacing.gate.searched(began, found_update=was_running)
        if tracked.state.result.needs_description:
            await self._engine.describe([tracked])
        if remaining := self._check(tracked, has_waited=True):
            await remaining

    def _rules_out_update(self, tracked: Tracked) -> bool:
        """Whether every event until now shows that no runc update is under way."""
        self._drain()
        pacing = self._pacings.get(tracked)
        return bool(pacing and pacing.is_watched and pacing.gate and not pacing.gate.is_in_doubt)

    def _is_due(self, tracked: Tracked, pacing: _Pacing) -> bool:
        """If the check has to wait, it is queued for later."""
        if pacing.gate and pacing.gate.needs_silence:
            self._drain()  # as late as possible, since the writer may have gone on
        now, backoff = time.monotonic(), pacing.backoff
        # Whether a pending denial counts depends on what wrote next, so all of those events must be in.
        silence = SETTLE if (pending := tracked.state.result.unfinished) and pending.access else 0
        moment = pacing.gate.opens_at(now, silence) if pacing.gate else now
        pacing.is_held = moment > now
        is_retry = backoff.phase == Phase.FAILING and pacing.touched_at is None
        if is_retry and not self._engine.is_outdated(tracked):
            moment = max(moment, backoff.not_before)
        if moment > now:
            self._queue.add_at(tracked, moment, Priority.URGENT)
        return moment <= now

    def _begin_check(self, tracked: Tracked, pacing: _Pacing | None) -> _CheckStart:
        now, status = time.monotonic(), tracked.state.status
        is_slow = bool(tracked.state.description) and self._engine.filters.is_slow(tracked)
        if not pacing:
            return _CheckStart(None, now, is_slow, write=True)
        if pacing.was_written and tracked.filter:
            tracked.filter.was_written()
        touched_at = pacing.touched_at
        is_rewrite = touched_at is not None and (not pacing.gate or pacing.gate.saw_rewrite)
        writes = Writes(pacing.was_written, is_rewrite, is_denial=touched_at is not None and not is_rewrite)
        pacing.touched_at, pacing.was_written = None, False
        write = pacing.backoff.may_write(now, is_loss_known=not status or status.is_denied)
        return _CheckStart(pacing, now, is_slow, write, touched_at, writes)

    def _follow_up(self, tracked: Tracked, start: _CheckStart, outcome: Outcome) -> bool:
        """Reports the outcome, and schedules the next check. Returns whether that check must run now."""
        if tracked not in self._registry:
            return False
        state, now = tracked.state, start.now
        if start.pacing and state.status:
            self._back_off(tracked, start.pacing, start, outcome)
        # A container that seems to have no GPUs may have been read before NVIDIA's hook ran.
        if (not state.is_described or state.lacks_requested_gpus) and self._registry.may_yet_start(tracked):
            pause = min(max((now - tracked.found_at) / 4, START_POLL[0]), START_POLL[1])
            self._queue.add_at(tracked, now + pause, Priority.NORMAL)
        if outcome.unsettled:
            self._queue.add_at(tracked, now + SETTLE, Priority.URGENT)
        if state.result.needs_description:
            self.request(tracked)
        if pacing := self._pacings.get(tracked):
            self._watch_children(tracked, pacing)
            if state.result.needs_description or (outcome.tried and state.result.seen.access.mounted):
                pacing.changed_at = now
            delays = LATE_FOLLOW_UPS if state.result.seen.access.added else FOLLOW_UPS
            if delay := next((each for each in delays if pacing.changed_at + each > now), 0):
                self._queue.add_at(tracked, pacing.changed_at + delay, Priority.NORMAL)
        if start.writes.to_list:
            self.on_write(tracked)
        self._on_checked(
            tracked, outcome._replace(touched_at=start.touched_at, was_written=start.writes.to_list)
        )
        # A container that has only now been watched is read again, so that no change is missed in between.
        return not start.pacing and self._watch(tracked) is not None

    def _back_off(self, tracked: Tracked, pacing: _Pacing, start: _CheckStart, outcome: Outcome) -> None:
        backoff, now, status = pacing.backoff, start.now, tracked.state.status
        is_missing = bool(status and status.is_denied)
        if outcome.lost:
            backoff.lost(now if start.touched_at is None else start.touched_at)
        if outcome.overtaken:
            backoff.repaired(now)
            backoff.lost(now)
        elif outcome.tried and is_missing:
            backoff.failed(now)
        elif outcome.tried:
            backoff.repaired(time.monotonic())
            self._listener.note_repair()
        elif not is_missing:
            backoff.holds(now)
        self._was_batch_useful |= outcome.tried

        if is_missing and not self._engine.host.config.dry_run and not tracked.state.awaits:
            pause = 0 if outcome.overtaken or not outcome.unsettled else SETTLE
            self._queue.add_at(tracked, max(backoff.not_before, now + pause), Priority.URGENT)
        elif start.touched_at is not None and not pacing.gate:
            # systemd closes its old program after the last event.
            self._queue.add_at(tracked, now + SETTLE, Priority.URGENT)
        elif backoff.fighting:
            self._queue.add_at(tracked, now + 1.1 * Backoff.PEACE, Priority.NORMAL)
        if backoff.fighting != tracked.state.fighting:
            self._counts["fights"] += backoff.fighting
            tracked.state = tracked.state._replace(fighting=backoff.fighting)

    def _watch(self, tracked: Tracked) -> _Pacing | None:
        """Watches the container, if it needs that.

        This precedes reading its filter, so that no change is missed.
        """
        pacing = self._pacings.get(tracked)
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
                self.note_unit(tracked)
                self._rules.unwatch(tracked)
            pacing.is_watched, pacing.children = self._listener.watch(tracked), ()
        return pacing

    def _watch_for_rules(self, tracked: Tracked) -> None:
        """Any other running container may yet be lent a GPU."""
        description = tracked.state.description
        if not description or not description.has_bundle or description.container.sandbox:
            self._rules.unwatch(tracked)
        elif self._engine.host.inventory.loaded:
            self._rules.watch(tracked, f"{tracked.site.cgroup}/{description.subgroup}".rstrip("/"))

    def _watch_children(self, tracked: Tracked, pacing: _Pacing) -> None:
        """A loss erases what a v1 child had, so we must see each change to its list as it happens."""
        children = tracked.state.result.child_cgroups[:MAX_WATCHED_CHILDREN]
        if tracked.places and (pacing.has_child_changed or children != pacing.children):
            self._listener.watch_children(tracked, children)
            pacing.children, pacing.has_child_changed = children, False
            self.request(tracked)  # a child may have been written before its watch was added

    def _unwatch(self, tracked: Tracked) -> None:
        if self._pacings.pop(tracked, None):
            self._listener.unwatch(tracked)
