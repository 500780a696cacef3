"""Writes incidents to the history shortly after each repair."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from typing import NoReturn

from reconciler.base import clock, counters
from reconciler.base.waiting import Backoff, Wakeup
from reconciler.daemon.affected import AffectedFollower
from reconciler.daemon.recovery import Recovery
from reconciler.daemon.totals import TotalsFollower
from reconciler.incidents.incident import Incident
from reconciler.incidents.recorder import Recorder
from reconciler.kubernetes.publisher import EventPublisher
from reconciler.output.changes import log_incidents
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.state import TrackedContainer
from reconciler.triggers.refusals import RefusalListener

HEARTBEAT = 2.0
LATE = 0.25

DELAY = 0.25  # lets a systemd reload finish, so that its repairs run first and share one write
GAP = 0.75  # the pause after a write, so that constant losses cost only one write a second
RETRY = (1.0, 30.0)  # the first and the longest wait while the history cannot be written
UPKEEP = 3600.0  # old incidents expire this often
STOP_TIME = 0.8

log = logging.getLogger(__name__)


class StallDetector:
    """Detects when the daemon was stopped or starved of CPU.

    inotify events have no timestamp, so an event that is read just after a stall may be an old one.
    """

    def __init__(self) -> None:
        self._heartbeat_at = inf
        self._stalled_from = self._stalled_until = -inf

    async def run(self) -> NoReturn:
        while True:
            self._check()
            self._heartbeat_at = time.monotonic()
            await asyncio.sleep(HEARTBEAT)

    def note_resumed(self, *_: object) -> None:
        """Records a stall.

        As the SIGCONT handler, it also catches stops that are too short to miss a heartbeat.
        """
        now = time.monotonic()
        if now > self._stalled_until:
            self._stalled_from = min(self._heartbeat_at, now)
        self._stalled_until = now + LATE  # the events that piled up take a moment to read

    def _check(self) -> None:
        if time.monotonic() > self._heartbeat_at + HEARTBEAT + LATE:
            self.note_resumed()

    def stalled_since(self, read_at: float) -> float | None:
        """If an event that was read at that time may have been delayed, returns when the stall began."""
        self._check()
        return self._stalled_from if self._stalled_from <= read_at <= self._stalled_until else None


class IncidentFollower:
    def __init__(
        self,
        engine: Engine,
        stalls: StallDetector,
        refusals: RefusalListener,
        recovery: Recovery,
        events: EventPublisher,
    ) -> None:
        self._engine = engine
        self._stalls = stalls
        self._events = events
        self.affected = AffectedFollower(engine, refusals, recovery, self._amend, events.note_signals)
        self.totals = TotalsFollower(engine)
        self._recorder = Recorder(engine, self._publish, self.affected.add)
        self._due = Wakeup()
        self._is_loaded = self._has_recalled = False

    def note(self, tracked: TrackedContainer, outcome: Outcome) -> Incident | None:
        if self._is_standing_by:
            return None
        event_at = outcome.touched_at or (outcome.read_at if outcome.was_written else None)
        incident = self._recorder.note(tracked, outcome, event_at and self._stalls.stalled_since(event_at))
        if incident:
            self._due.set()
        return incident

    def _amend(self, incident: Incident) -> None:
        self._recorder.amend(incident)
        self._due.set()

    def forget(self, tracked: TrackedContainer) -> None:
        self.affected.forget(tracked)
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
        self.totals.due.set()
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
        if not self._is_loaded and self._recorder.health.is_up and await self._recorder.load() is not None:
            self._is_loaded = True
            self.after_sweep()

    async def answer(self) -> NoReturn:
        backoff = Backoff(*RETRY)
        while True:
            if not (is_down := self._recorder.health.is_down):
                backoff.reset()
            if await self._due.wait_at_most(backoff.next() if is_down else UPKEEP):
                await asyncio.sleep(DELAY)
                self._due.clear()
            await self.catch_up()
            await asyncio.sleep(GAP)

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
            counters.INCIDENTS.labels(incident.trigger.kind.value).inc()
        for incident in ended:
            counters.OUTAGE_SECONDS.observe(incident.shortest)
        self.totals.note(sorted((*begun, *ended), key=lambda each: each.found_at))
        log_incidents(begun, ended)
        self._events.note(begun, ended)
