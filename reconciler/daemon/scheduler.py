"""Turns cgroup events into looks at containers, each at the earliest moment that is safe."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from reconciler.base.errors import GoneError, reason
from reconciler.cgroup.hierarchy import Hierarchy
from reconciler.core.model import State
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.tracked import Tracked
from reconciler.triggers.cgroups import CgroupWatcher, Touched, TreeChanged
from reconciler.triggers.pacing import Backoff, NoiseBudget, Sign, WriterGate

SLICE = 0.001  # routine work gives way to events this often
START_POLL = (0.01, 1.0)  # the shortest and longest wait for a container to start
SETTLE = 0.05
NAPS = 4


@dataclass(slots=True)
class _Pace:
    places: object  # the container's, which are replaced when its cgroups are opened anew
    gate: WriterGate | None
    watched: bool = False
    backoff: Backoff = field(default_factory=Backoff)
    touched_at: float | None = None  # the first sign of a loss since the last look


class Scheduler:
    def __init__(
        self, engine: Engine, counts: Counter[str], on_look: Callable[[Tracked, Outcome], None]
    ) -> None:
        self._engine = engine
        self._counts = counts
        self._on_look = on_look
        self._loop = asyncio.get_running_loop()
        self._watcher: CgroupWatcher | None = None
        self._paces: dict[Tracked, _Pace] = {}
        self._urgent: dict[Tracked, None] = {}
        self._routine: dict[Tracked, None] = {}
        self._tree_changes: dict[tuple[Hierarchy, str], None] = {}
        self._timers: dict[Tracked, asyncio.TimerHandle] = {}
        self._soon: asyncio.Handle | None = None
        self._noise = NoiseBudget()
        self.on_blind: Callable[[], None] = lambda: None  # events were or will be missed
        engine.on_goal = self.request

    def start_scan(self) -> None:
        if not self._watcher:
            try:
                self._watcher = CgroupWatcher(self._engine.host.config.paths.cgroup)
            except OSError as error:
                self._engine.host.note("inotify", f"{reason(error)}; raise fs.inotify.max_user_instances")
                return
            self._engine.registry.on_enter = self._watcher.enter
            self._listen()
        self._watcher.start_scan()

    def finish_scan(self) -> None:
        if self._watcher:
            self._watcher.finish_scan()
            self._engine.host.note("inotify", self._watcher.error)

    def request(self, tracked: Tracked) -> None:
        self._routine[tracked] = None
        self._work_soon()

    def forget(self, tracked: Tracked) -> None:
        self._unwatch(tracked)
        self._dequeue(tracked)

    def _dequeue(self, tracked: Tracked) -> None:
        self._urgent.pop(tracked, None)
        self._routine.pop(tracked, None)
        if timer := self._timers.pop(tracked, None):
            timer.cancel()

    def is_quiet(self, tracked: Tracked) -> bool:
        """No v1 writer has been at work lately."""
        pace = self._paces.get(tracked)
        if not pace or not pace.gate:
            return True
        self._drain()
        return pace.gate.is_idle(time.monotonic())

    def _listen(self) -> None:
        if self._watcher:
            self._loop.add_reader(self._watcher.fileno(), self._on_readable)

    def _on_readable(self) -> None:
        self._drain()
        if not self._work() and self._noise.spend(time.monotonic()) and self._watcher:
            self._loop.remove_reader(self._watcher.fileno())
            self._loop.call_later(NoiseBudget.PAUSE, self._listen)

    def _drain(self) -> None:
        now = time.monotonic()
        for event in self._watcher.read() if self._watcher else ():
            if isinstance(event, Touched):
                self._touch(event.tracked, event.sign, now)
            elif isinstance(event, TreeChanged):
                self._tree_changes[event] = None
            else:
                self._counts["overflows"] += 1
                self.on_blind()
        if self._urgent or self._tree_changes:
            self._work_soon()

    def _touch(self, tracked: Tracked, sign: Sign, now: float) -> None:
        pace = self._paces[tracked]
        if sign in (Sign.ATTACH, Sign.DENY) and pace.touched_at is None:
            pace.touched_at = now
        if pace.gate:
            pace.gate.is_old_runc = tracked.is_old_runc
            pace.gate.see(sign, now)
        if sign in (Sign.DENY, Sign.ALLOW):
            if tracked.filter:
                tracked.filter.was_written()
            tracked.risk_is_stale = True
        elif sign != Sign.ATTACH and tracked not in self._timers:
            return  # a read or a freeze matters only to a repair that is waiting
        self._urgent[tracked] = None

    def _work_soon(self) -> None:
        if not self._soon:
            self._soon = self._loop.call_soon(self._work_now)

    def _work_now(self) -> None:
        self._soon = None
        self._work()

    def _work(self) -> bool:
        """Returns whether it repaired something, or the tree changed."""
        fruitful = bool(self._tree_changes)
        for tracked in list(self._urgent):
            fruitful |= self.look(tracked)
        deadline = time.monotonic() + SLICE
        while self._tree_changes or self._routine:
            if time.monotonic() > deadline:
                self._work_soon()
                break
            if self._tree_changes:
                self._rescan(*next(iter(self._tree_changes)))
            else:
                self.look(next(iter(self._routine)))
        return fruitful

    def _rescan(self, hierarchy: Hierarchy, cgroup: str) -> None:
        del self._tree_changes[hierarchy, cgroup]
        for tracked in self._engine.registry.rescan(hierarchy, cgroup):
            if tracked.places and all(own != hierarchy for own, _ in tracked.places):
                tracked.close()  # on a hybrid host its other half came late
            self._routine[tracked] = None
        self._check_watches()

    def look(self, tracked: Tracked) -> bool:
        """Adopts, checks and repairs now, or sets a timer. Returns whether it repaired."""
        engine = self._engine
        if tracked in engine.registry and not tracked.is_described:
            engine.adopt(tracked)
        elif tracked in engine.registry and tracked.is_unserved:
            engine.revisit(tracked)
        pace = self._pace(tracked) if tracked in engine.registry else None
        held_until = self._sit_out_writer(pace) if pace else None
        self._dequeue(tracked)
        if tracked not in engine.registry:
            return False
        if held_until:
            self._look_at(tracked, held_until)
            return False
        now = time.monotonic()
        # One that looks unserved may have been read from a runtime's helper, before the hook ran.
        if (not tracked.is_described or tracked.is_unserved) and engine.registry.may_yet_start(tracked):
            self._look_at(tracked, now + min(max((now - tracked.found_at) / 4, START_POLL[0]), START_POLL[1]))
        outcome = self._paced(tracked, pace, now) if pace else engine.reconcile(tracked)
        if tracked in engine.registry:
            if outcome.unsettled:
                self._look_at(tracked, now + SETTLE)
            self._on_look(tracked, outcome)
        return outcome.tried

    def _sit_out_writer(self, pace: _Pace) -> float | None:
        """Returns when to try again, if a v1 writer is still at work.

        Short waits block: the loop's timers count in milliseconds, and each wake-up slows the writer.
        """
        naps = 0 if pace.backoff.fighting else NAPS
        while pace.gate:
            self._drain()  # as late as possible, since runc may have just begun
            now = time.monotonic()
            moment = pace.gate.opens_at(now)
            if moment <= now:
                break
            if not naps or moment - now > 2 * WriterGate.QUIET:
                return moment
            naps -= 1
            time.sleep(moment - now)
        return None

    def _paced(self, tracked: Tracked, pace: _Pace, now: float) -> Outcome:
        backoff, before = pace.backoff, tracked.status
        touched_at, pace.touched_at = pace.touched_at, None
        waiting = backoff.fighting and now < backoff.not_before
        if before and before.state == State.FAILED and touched_at is None and now < backoff.not_before:
            self._look_at(tracked, backoff.not_before)
            return Outcome()
        # In a fight the loss is first recorded, and the repair waits its turn.
        write = not waiting and not (backoff.fighting and before and not before.missing)
        outcome = self._engine.reconcile(tracked, write=write)
        status = tracked.status
        if not status or tracked not in self._engine.registry:
            return outcome
        if outcome.lost:
            backoff.lost(now if touched_at is None else touched_at)
        if outcome.tried and pace.gate:
            pace.gate.repaired()
        if outcome.overtaken:
            backoff.repaired(now)
            backoff.lost(now)
        elif outcome.tried and status.missing:
            backoff.failed(now)
        elif outcome.tried:
            backoff.repaired(time.monotonic())
            self._noise.refill()
        elif not status.missing:
            backoff.holds(now)
        if status.missing and not self._engine.host.config.dry_run:
            self._look_at(tracked, max(backoff.not_before, now))
        elif touched_at is not None and not pace.gate:
            self._look_at(tracked, now + SETTLE)  # systemd closes its old program after the last event
        elif backoff.fighting:
            self._look_at(tracked, now + 1.1 * Backoff.PEACE)
        if backoff.fighting and not tracked.fighting:
            self._counts["fights"] += 1
        tracked.fighting = backoff.fighting
        return outcome

    def _look_at(self, tracked: Tracked, moment: float) -> None:
        if timer := self._timers.get(tracked):
            if timer.when() <= moment:
                return
            timer.cancel()
        self._timers[tracked] = self._loop.call_at(moment, self.look, tracked)

    def _pace(self, tracked: Tracked) -> _Pace | None:
        """Watches the container before its filter is read, so that no change falls between."""
        pace = self._paces.get(tracked)
        if pace and pace.watched and pace.places is tracked.places:
            return pace
        if tracked.description:
            with suppress(GoneError, OSError):  # the look that follows reports these
                self._engine.hold_filter(tracked)
        if not tracked.places:
            self._unwatch(tracked)
            return None
        if not pace or pace.places is not tracked.places:
            has_list = any(hierarchy.version == 1 for hierarchy, _ in tracked.places)
            pace = self._paces[tracked] = _Pace(tracked.places, WriterGate() if has_list else None)
        pace.watched = bool(self._watcher and self._watcher.watch(tracked))
        self._check_watches()
        return pace

    def _check_watches(self) -> None:
        host = self._engine.host
        if self._watcher and self._watcher.error and not host.trouble.get("inotify"):
            host.note("inotify", self._watcher.error)
            self.on_blind()

    def _unwatch(self, tracked: Tracked) -> None:
        if self._paces.pop(tracked, None) and self._watcher:
            self._watcher.unwatch(tracked)

    def close(self) -> None:
        for tracked in [*self._timers, *self._paces]:
            self.forget(tracked)
        self._routine.clear()
        self._tree_changes.clear()
        if watcher := self._watcher:
            self._watcher = None
            self._loop.remove_reader(watcher.fileno())
            watcher.close()
