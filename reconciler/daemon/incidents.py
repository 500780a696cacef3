"""Writes incidents to the history shortly after each repair, and tracks the processes to restart."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

from reconciler.base import clock
from reconciler.base.threads import BlockingCalls
from reconciler.core.incident import AffectedProcess, Incident
from reconciler.daemon.stalls import StallDetector
from reconciler.daemon.waiting import Wakeup, in_slices
from reconciler.history.recorder import Recorder
from reconciler.output import journal
from reconciler.reconcile import aftermath
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.tracked import Tracked
from reconciler.sources import suspects

DELAY = 0.25  # lets a systemd reload finish, so that its repairs run first and share one write
GAP = 0.75  # the pause after a write, so that constant losses cost only one write a second
RETRY = (1.0, 30.0)  # the first and the longest wait while the history cannot be written
UPKEEP = 3600.0  # old incidents expire this often
PROCESS_POLL = 2.0
STOP_TIME = 0.8

log = logging.getLogger(__name__)


class IncidentFollower:
    def __init__(
        self, engine: Engine, counts: Counter[str], on_outage: Callable[[float], None], stalls: StallDetector
    ) -> None:
        # Called with the incidents that have begun and those that have ended.
        self.on_incidents: Callable[[Sequence[Incident], Sequence[Incident]], None] = lambda begun, ended: (
            None
        )
        self._engine = engine
        self._counts = counts
        self._on_outage = on_outage
        self._stalls = stalls
        self._recorder = Recorder(engine, counts)
        self._recorder.on_incidents = self._publish
        self._due = Wakeup()
        self._affected_changed = Wakeup()
        self._is_loaded = self._has_recalled = False

    def note(self, tracked: Tracked, outcome: Outcome) -> Incident | None:
        if self._is_standing_by:
            return None
        event_at = outcome.touched_at or (outcome.read_at if outcome.was_written else None)
        incident = self._recorder.note(tracked, outcome, event_at and self._stalls.stalled_since(event_at))
        if incident:
            self._due.set()
        return incident

    def forget(self, tracked: Tracked) -> None:
        is_listening = self._has_events and not self._stalls.stalled_since(time.monotonic())
        if self._recorder.note_exit(tracked, is_exact=is_listening):
            self._due.set()

    def note_role_change(self) -> None:
        """Reloads the history after a change of standby, because the other daemon has been writing it."""
        self._is_loaded = self._has_recalled = False
        self._recorder.take_over()
        self._due.set()

    @property
    def _is_standing_by(self) -> bool:
        return bool(self._engine.host.standing_by_for)

    @property
    def _has_events(self) -> bool:
        return self._engine.host.health["inotify"].is_up

    def after_sweep(self) -> None:
        if not self._is_standing_by and self._recorder.close_stale():
            self._due.set()

    async def catch_up(self) -> None:
        if self._is_standing_by and not self._recorder.unsaved:
            self._recorder.health.unused()
            return
        if not self._has_recalled:
            self._has_recalled = True
            await self._recorder.recall(verify=True)
        await self._recorder.record(verify=True)
        if not self._is_loaded and self._recorder.health.is_up and await self._recorder.load():
            self._is_loaded = True
            self.after_sweep()
        self._affected_changed.set()

    async def answer(self) -> NoReturn:
        retry = RETRY[0]
        while True:
            is_down = self._recorder.health.is_down
            if await self._due.wait_at_most(retry if is_down else UPKEEP):
                await asyncio.sleep(DELAY)
                self._due.clear()
            retry = min(2 * retry, RETRY[1]) if is_down else RETRY[0]
            await self.catch_up()
            await asyncio.sleep(GAP)

    async def watch_affected(self) -> NoReturn:
        proc, calls = self._engine.host.config.paths.proc, BlockingCalls[str, set[AffectedProcess]]()
        while True:
            await self._affected_changed.wait_at_most(None)
            affected = [t async for t in in_slices(self._engine.registry) if t.state.aftermath.affected]
            while affected and not self._affected_changed.is_set():
                await asyncio.sleep(PROCESS_POLL)
                check = partial(_ended, proc, [tracked.state.aftermath.affected for tracked in affected])
                ended = await calls.run_one("processes", check, PROCESS_POLL)
                if ended and not isinstance(ended, Exception):
                    async for tracked in in_slices(affected):
                        aftermath.drop_affected(tracked, ended)
                affected = [tracked for tracked in affected if tracked.state.aftermath.affected]

    async def finish(self) -> None:
        """Stores the pending incidents at shutdown, for at most STOP_TIME."""
        if self._has_events and self._recorder.health.is_up:
            self._recorder.note_stop(clock.since_boot(self._stalls.stalled_since(time.monotonic())))
        if self._recorder.unsaved:
            with suppress(TimeoutError):
                async with asyncio.timeout(STOP_TIME):
                    await self._recorder.record(may_wait=False)
        if count := self._recorder.unsaved:
            log.error("up to %d incidents were lost, because they could not be written to the history", count)

    def _publish(self, begun: Sequence[Incident], ended: Sequence[Incident]) -> None:
        for incident in begun:
            self._counts[f"incidents {incident.trigger.kind}"] += 1
        for incident in ended:
            self._on_outage(incident.shortest)
        journal.log_incidents(begun, ended)
        self.on_incidents(begun, ended)


def _ended(proc: str, groups: Iterable[Iterable[AffectedProcess]]) -> set[AffectedProcess]:
    return {
        each for group in groups for each in group if not suspects.still_runs(proc, each.pid, each.started_at)
    }
