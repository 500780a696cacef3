"""Turns the results of checks into incidents and stores them, for both the daemon and `once`."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from reconciler.base import clock
from reconciler.base.errors import GoneError, UnreadableError
from reconciler.base.threads import BlockingCalls
from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.repairnotes import Repair
from reconciler.core.incident import (
    AffectedProcess,
    ContainerRun,
    Ending,
    Incident,
    affected_processes,
    merged,
)
from reconciler.core.model import Status
from reconciler.history import file, reader, writer
from reconciler.history.backlog import Backlog, key_of
from reconciler.reconcile import aftermath
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.investigation import Investigator
from reconciler.reconcile.outages import IncidentUpdate, Outages, is_run_of
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.tracked import Tracked
from reconciler.sources import suspects

T = TypeVar("T")

LAST_INCIDENTS = 5
BATCH = 500  # updates; far fewer than the backlog holds, so that none is dropped while the disk works

log = logging.getLogger(__name__)


class _Stored(NamedTuple):
    still_open: list[Incident]
    affected: Mapping[ContainerRun, list[AffectedProcess]]
    last: list[list[Incident]]  # for each named container
    obstacle: str  # why the history cannot be written, if so


class Recorder:
    """No method raises when the history fails. The failure is reported through `health`."""

    def __init__(self, engine: Engine, counts: Counter[str] | None = None) -> None:
        # Called with the incidents that have begun and those that have ended, stored or not.
        self.on_incidents: Callable[[Sequence[Incident], Sequence[Incident]], None] = lambda begun, ended: (
            None
        )
        self.health = engine.host.health["history"]
        self._engine = engine
        self._counts = Counter[str]() if counts is None else counts
        self._outages = Outages()
        self._investigator = Investigator(engine.host)
        self._calls = BlockingCalls[str, Any]()
        self._noted: list[IncidentUpdate] = []
        self._backlog = Backlog()
        self._open: dict[int, Incident] = {}  # those that the history has as open, by number
        self._is_verified = False
        self._own_since = clock.since_boot()

    def note(self, tracked: Tracked, outcome: Outcome, stalled_since: float | None = None) -> Incident | None:
        """Takes the outcome of a check, without blocking.

        Returns the incident if it is new or has changed.
        """
        return self._take(self._outages.note(tracked, outcome, stalled_since))

    def note_exit(self, tracked: Tracked, *, is_exact: bool) -> Incident | None:
        return self._take(self._outages.note_exit(tracked, is_exact=is_exact))

    def _take(self, update: IncidentUpdate | None) -> Incident | None:
        if update:
            self._noted.append(update)
        return update and update.incident

    def note_stop(self, listened_until: float) -> None:
        self._noted += self._outages.ongoing(listened_until)

    def close_stale(self) -> bool:
        """Ends the stored incidents that are over. Returns whether there may be any."""
        if self.health.is_down:
            return False
        updates = list(self._outages.close_stale(self._open.values(), self._engine.registry.at))
        self._noted += updates
        return bool(updates)

    @property
    def unsaved(self) -> int:
        """The number of updates that are not stored yet."""
        return len(self._noted) + len(self._backlog)

    async def load(self, named: Sequence[Tracked] = (), *, may_recover: bool = False) -> bool:
        """Loads the open incidents, the processes to restart, and the named containers' latest incidents."""
        if not (found := await self._call(partial(self._read, named, may_recover=may_recover))):
            return False
        self._open = {incident.number: incident for incident in found.still_open}
        self._add_affected(found.affected)
        if found.obstacle and named:
            self.health.down(found.obstacle)
        # An incident that has ended is shown as ended, even by a command that may not write the history.
        closed = self._outages.close_stale(found.still_open, self._engine.registry.at)
        ended = {
            each.incident.number: each.incident for each in closed if each.incident.ending != Ending.EXITED
        }
        for tracked, incidents in zip(named, found.last, strict=True):
            aftermath.keep_incidents(tracked, [ended.get(each.number, each) for each in incidents])
        return True

    def _read(self, named: Sequence[Tracked], *, may_recover: bool) -> _Stored:
        paths, within = self._engine.host.config.paths, self._engine.host.hierarchies
        with reader.reading(paths.history, may_recover=may_recover) as history:
            affected: dict[ContainerRun, list[AffectedProcess]] = {}
            for incident in history.with_processes(suspects.boot_id()):
                if running := suspects.running(paths.proc, incident):
                    affected.setdefault(incident.subject, []).extend(running)
            last = [history.last_of(tracked.site.key, LAST_INCIDENTS) for tracked in named]
            last = [[suspects.as_it_stands(paths.proc, within, each) for each in found] for found in last]
            return _Stored(history.still_open(), affected, last, file.obstacle(paths.history))

    async def record(self, *, may_wait: bool = True, verify: bool = False) -> None:
        """Completes and stores the pending updates.

        With `verify`, the first call checks the file for damage.
        """
        batches = [self._noted[start : start + BATCH] for start in range(0, len(self._noted), BATCH)]
        for batch in batches or [[]]:
            await self._record(batch, may_wait=may_wait, verify=verify)

    async def recall(self, *, verify: bool = False) -> None:
        """Stores the repairs that others made and did not store. Call it before `record`, which they date."""
        recalled: list[IncidentUpdate] = []
        for tracked in self._engine.registry:
            if tracked.memory.record.observation or tracked.memory.record.held:
                with suppress(GoneError, OSError):
                    found = await self._engine.filters.use(tracked, partial(_unstored, tracked.state.status))
                    recalled += self._outages.recall(tracked, [r for r in found if r.at < self._own_since])
                await asyncio.sleep(0)
        self._noted[:0] = recalled
        for start in range(0, len(recalled), BATCH):
            await self._record(recalled[start : start + BATCH], may_wait=False, verify=verify)

    def take_over(self) -> None:
        """The repairs until now were another daemon's."""
        self._own_since = clock.since_boot()

    async def _record(self, batch: list[IncidentUpdate], *, may_wait: bool, verify: bool) -> None:
        """`batch` is the start of the pending updates."""
        noted = await self._after_earlier_repairs(batch)
        updates = await self._investigator.complete(noted, may_wait=may_wait)
        del self._noted[: len(batch)]  # only now, so that a cancelled call loses nothing
        changed: dict[object, Incident] = {}
        dropped = 0
        for update in updates:
            key = key_of(update.incident)
            changed[key] = merged(changed[key], update.incident) if key in changed else update.incident
            dropped += not self._backlog.add(update.incident) and bool(update.circumstances)
        if dropped:
            self._counts["incidents dropped"] += dropped
            log.error("%d incidents were dropped, because too many are waiting to be written", dropped)
        begun = [key_of(update.incident) for update in updates if update.circumstances]

        stored = await self._store(verify=verify)
        latest = {key: stored.get(key, own) for key, own in changed.items()}
        # Two updates may belong to one stored incident, and another process may already have reported its
        # start.
        ended = {each.number or key: each for key, each in latest.items() if not each.is_open}.values()
        affected: dict[ContainerRun, list[AffectedProcess]] = {}
        for incident in ended:
            affected.setdefault(incident.subject, []).extend(affected_processes(incident))
        self._add_affected(affected)
        self.on_incidents(
            [latest[key] for key in begun if latest[key].found_at >= changed[key].found_at], list(ended)
        )
        await self._mark_stored(stored.values())

    async def _mark_stored(self, incidents: Iterable[Incident]) -> None:
        ends = {each.subject: each.ended_at for each in incidents if each.ending == Ending.REPAIRED}
        for subject, until in ends.items():
            if (tracked := self._engine.registry.at(subject.cgroup)) and tracked.memory.may_write:
                with suppress(GoneError, OSError):
                    await self._engine.filters.use(tracked, partial(_mark_stored, until))
                await asyncio.sleep(0)

    async def _after_earlier_repairs(self, updates: list[IncidentUpdate]) -> list[IncidentUpdate]:
        """An unobserved loss began after the last stored repair, which another process may have made."""
        unobserved = {
            key_of(a.incident): a.incident for a in updates if a.circumstances and not a.incident.is_exact
        }
        config = self._engine.host.config

        def read() -> dict[object, float]:
            with reader.reading(config.paths.history, may_recover=True) as history:
                return {key: history.last_restored(i.subject, i.found_at) for key, i in unobserved.items()}

        found = await self._calls.run_one("file", read, config.source_timeout) if unobserved else {}
        if isinstance(found, Exception):
            return updates  # the write that follows reports this
        return [update.after(found.get(key_of(update.incident), 0.0)) for update in updates]

    async def _store(self, *, verify: bool) -> dict[object, Incident]:
        """Writes the backlog. Returns its incidents as stored, or an empty dict if the write failed."""
        waiting = self._backlog.waiting()
        stored = await self._call(partial(self._save, waiting, verify=verify))
        if stored is None:
            return {}
        self._backlog.clear()
        self.health.up()
        for incident in stored:
            self._open.pop(incident.number, None)
            if incident.is_open:
                self._open[incident.number] = incident
        return dict(zip(map(key_of, waiting), stored, strict=True))

    def _save(self, incidents: Sequence[Incident], *, verify: bool) -> list[Incident]:
        config = self._engine.host.config
        if self._is_verified and not reader.exists(config.paths.history):
            log.warning("the history was removed from %s, so a new one begins", config.paths.history)
            self._is_verified = False
        stored = writer.save(config, incidents, verify=verify and not self._is_verified)
        self._is_verified |= verify
        return stored

    async def _call(self, call: Callable[[], T]) -> T | None:
        config = self._engine.host.config
        found = await self._calls.run_one("file", call, config.source_timeout + file.LOCK_WAIT)
        if isinstance(found, TimeoutError):
            self.health.down(f"reading or writing {config.paths.history} timed out")
        elif isinstance(found, Exception):
            self.health.down(str(found) if isinstance(found, UnreadableError) else repr(found))
        else:
            return found  # type: ignore[no-any-return]
        return None

    def _add_affected(self, affected: Mapping[ContainerRun, list[AffectedProcess]]) -> None:
        for subject, processes in affected.items():
            tracked = self._engine.registry.at(subject.cgroup) if processes else None
            if tracked and is_run_of(subject, tracked):
                aftermath.add_affected(tracked, processes)


def _unstored(status: Status | None, device_filter: DeviceFilter) -> list[Repair]:
    return device_filter.ledger.repairs.unstored(lacks_devices=bool(status and status.missing))


def _mark_stored(until: float, device_filter: DeviceFilter) -> None:
    device_filter.ledger.repairs.mark_stored(until)
