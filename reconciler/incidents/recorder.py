"""Completes incidents and stores them, for both the daemon and `once`."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from reconciler.base import clock, counters
from reconciler.base.errors import GoneError, UnreadableError
from reconciler.base.threads import BlockingCalls
from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.recordstore import Repair
from reconciler.core.status import Status
from reconciler.incidents import historyfile, processes, store
from reconciler.incidents.incident import Ending, Incident, affected_processes, merged
from reconciler.incidents.investigation import Investigator
from reconciler.incidents.outages import Outages, is_run_of
from reconciler.incidents.processes import add_affected
from reconciler.incidents.update import IncidentUpdate
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.state import TrackedContainer

PER_CONTAINER = 200
MAX_INCIDENTS = 2000

_Key = tuple[object, float]

T = TypeVar("T")

LAST_INCIDENTS = 5
BATCH = 500  # updates; far fewer than the backlog holds, so that none is dropped while the disk works

log = logging.getLogger(__name__)


def key_of(incident: Incident) -> _Key:
    """A key that is the same for all of this process's updates about one loss."""
    return incident.subject.key, incident.found_at


class Backlog:
    """The incidents that wait in memory until the history can be written."""

    def __init__(self) -> None:
        self._waiting: dict[_Key, Incident] = {}
        self._last: dict[object, _Key] = {}
        self._counts = Counter[object]()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, incident: Incident) -> Incident | None:
        """Returns it with what was known of it before, or None if there is no room."""
        key, container = key_of(incident), incident.subject.key
        if earlier := self._waiting.get(key):
            self._waiting[key] = merged(earlier, incident)
            return self._waiting[key]
        if len(self._waiting) >= MAX_INCIDENTS:
            return None
        self._waiting[key] = incident
        self._counts[container] += 1
        last, self._last[container] = self._last.get(container), key
        if last and self._counts[container] > PER_CONTAINER:
            # Over the limit, the new incident replaces the previous one and counts it as a repeat.
            self._waiting[key] = incident._replace(repeats=self._waiting.pop(last).repeats + 1)
        return self._waiting[key]

    def waiting(self) -> list[Incident]:
        return list(self._waiting.values())

    def clear(self) -> None:
        self._waiting.clear()
        self._last.clear()
        self._counts.clear()


class _Stored(NamedTuple):
    still_open: list[Incident]
    with_running: list[Incident]  # those of which a process still runs
    last: list[Incident]  # of the named containers
    obstacle: str  # why the history cannot be written, if so


class Recorder:
    """No method raises when the history fails. The failure is reported through `health`."""

    def __init__(
        self,
        engine: Engine,
        on_incidents: Callable[[Sequence[Incident], Sequence[Incident]], None],
        on_affected: Callable[[TrackedContainer, Incident], None] = lambda tracked, incident: None,
    ) -> None:
        """`on_incidents` takes the incidents that have begun and those that have ended, stored or not.

        `on_affected` takes each incident that has ended, and has left a process that still runs.
        """
        self._on_affected = on_affected
        self._on_incidents = on_incidents
        self.health = engine.host.health["history"]
        self._engine = engine
        self._outages = Outages()
        self._investigator = Investigator(engine.host)
        self._calls = BlockingCalls[str, Any]()
        self._noted: list[IncidentUpdate] = []
        self._amended: list[Incident] = []
        self._backlog = Backlog()
        self._open: dict[int, Incident] = {}  # those that the history has as open, by number
        self._is_verified = False
        self._own_since = clock.since_boot()

    def note(
        self, tracked: TrackedContainer, outcome: Outcome, stalled_since: float | None = None
    ) -> Incident | None:
        """Takes the outcome of a check, without blocking.

        Returns the incident if it is new or has changed.
        """
        return self._take(self._outages.note(tracked, outcome, stalled_since))

    def note_exit(self, tracked: TrackedContainer, *, is_exact: bool) -> Incident | None:
        return self._take(self._outages.note_exit(tracked, is_exact=is_exact))

    def _take(self, update: IncidentUpdate | None) -> Incident | None:
        if update:
            self._noted.append(update)
        return update and update.incident

    def amend(self, incident: Incident) -> None:
        """Takes news of an incident's processes, to store with the next write."""
        self._amended.append(incident)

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
        return len(self._noted) + len(self._amended) + len(self._backlog)

    async def load(
        self, named: Sequence[TrackedContainer] = (), *, may_recover: bool = False
    ) -> list[Incident] | None:
        """Loads the open incidents and the processes to restart.

        Returns the named containers' latest incidents, or None if the history cannot be read.
        """
        if not (found := await self._call(partial(self._read, named, may_recover=may_recover))):
            return None
        self._open = {incident.number: incident for incident in found.still_open}
        self._add_affected(found.with_running)
        if found.obstacle and named:
            self.health.down(found.obstacle)
        # An incident that has ended is shown as ended, even by a command that may not write the history.
        closed = self._outages.close_stale(found.still_open, self._engine.registry.at)
        ended = {
            each.incident.number: each.incident for each in closed if each.incident.ending != Ending.EXITED
        }
        return [ended.get(each.number, each) for each in found.last]

    def _read(self, named: Sequence[TrackedContainer], *, may_recover: bool) -> _Stored:
        paths, within = self._engine.host.config.paths, self._engine.host.hierarchies
        with store.reading(paths.history, may_recover=may_recover) as reader:
            hurt = (
                processes.with_exits(paths.proc, each) for each in reader.with_processes(processes.boot_id())
            )
            with_running = [each for each in hurt if any(process.is_running for process in each.processes)]
            stored = (
                each for tracked in named for each in reader.last_of(tracked.cgroup.key, LAST_INCIDENTS)
            )
            last = [processes.as_it_stands(paths.proc, within, each) for each in stored]
            return _Stored(reader.still_open(), with_running, last, historyfile.obstacle(paths.history))

    async def record(self, *, may_wait: bool = True, verify: bool = False) -> None:
        """Completes and stores the pending updates.

        With `verify`, the first call checks the file for damage.
        """
        self._noted = [update.with_refusals() for update in self._noted]
        batches = [self._noted[start : start + BATCH] for start in range(0, len(self._noted), BATCH)]
        for batch in batches or [[]]:
            await self._record(batch, may_wait=may_wait, verify=verify)

    async def recall(self, *, verify: bool = False) -> None:
        """Stores the repairs that others made and did not store. Call it before `record`, which they date."""
        recalled: list[IncidentUpdate] = []
        for tracked in self._engine.registry:
            if tracked.record_cache.record.observation or tracked.record_cache.record.held:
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
        changed: dict[_Key, Incident] = {}
        dropped = 0
        for update in updates:
            key = key_of(update.incident)
            waiting = self._backlog.add(update.incident)
            changed[key] = waiting or update.incident
            dropped += not waiting and bool(update.circumstances)
        if dropped:
            counters.DROPPED_INCIDENTS.inc(dropped)
            log.error("%d incidents were dropped, because too many are waiting to be written", dropped)
        begun = [key_of(update.incident) for update in updates if update.circumstances]

        while self._amended:
            self._backlog.add(self._amended.pop())
        stored = await self._store(verify=verify)
        latest = {key: stored.get(key, own) for key, own in changed.items()}
        # Two updates may belong to one stored incident, and another process may already have reported its
        # start.
        closed = {each.number or key: each for key, each in latest.items() if not each.is_open}
        ended = await self._with_exits(list(closed.values()))
        self._add_affected(ended)
        self._on_incidents(
            [latest[key] for key in begun if latest[key].found_at >= changed[key].found_at], ended
        )
        await self._mark_stored(stored.values())

    async def _with_exits(self, incidents: list[Incident]) -> list[Incident]:
        if not any(each.processes for each in incidents):
            return incidents
        config = self._engine.host.config
        marked = map(partial(processes.with_exits, config.paths.proc), incidents)
        found = await self._calls.run_one("processes", partial(list, marked), config.source_timeout)
        return incidents if isinstance(found, Exception) else found

    async def _mark_stored(self, incidents: Iterable[Incident]) -> None:
        ends = {each.subject: each.ended_at for each in incidents if each.ending == Ending.REPAIRED}
        for subject, until in ends.items():
            if (tracked := self._engine.registry.at(subject.cgroup)) and tracked.record_cache.may_write:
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
            with store.reading(config.paths.history, may_recover=True) as reader:
                return {key: reader.last_restored(i.subject, i.found_at) for key, i in unobserved.items()}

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
        if self._is_verified and not store.exists(config.paths.history):
            log.warning("the history was removed from %s, so a new one begins", config.paths.history)
            self._is_verified = False
        stored = store.save(config, incidents, verify=verify and not self._is_verified)
        self._is_verified |= verify
        return stored

    async def _call(self, call: Callable[[], T]) -> T | None:
        config = self._engine.host.config
        found = await self._calls.run_one("file", call, config.source_timeout + historyfile.LOCK_WAIT)
        if isinstance(found, TimeoutError):
            self.health.down(f"reading or writing {config.paths.history} timed out")
        elif isinstance(found, Exception):
            self.health.down(str(found) if isinstance(found, UnreadableError) else repr(found))
        else:
            return found  # type: ignore[no-any-return]
        return None

    def _add_affected(self, incidents: Iterable[Incident]) -> None:
        """A process needs no restart before its container has the devices again."""
        found: dict[TrackedContainer, list[Incident]] = {}
        for incident in (each for each in incidents if each.processes and each.is_restored):
            if (tracked := self._engine.registry.at(incident.subject.cgroup)) and is_run_of(
                incident.subject, tracked
            ):
                found.setdefault(tracked, []).append(incident)
                self._on_affected(tracked, incident)
        for tracked, own in found.items():
            add_affected(tracked, (each for incident in own for each in affected_processes(incident)))


def _unstored(status: Status | None, device_filter: DeviceFilter) -> list[Repair]:
    return device_filter.store.repairs.unstored(lacks_devices=bool(status and status.missing))


def _mark_stored(until: float, device_filter: DeviceFilter) -> None:
    device_filter.store.repairs.mark_stored(until)
