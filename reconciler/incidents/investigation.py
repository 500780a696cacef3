"""Adds to incidents the facts that are slow to read: the trigger, and the affected processes."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from reconciler.base import clock
from reconciler.base.errors import UnreadableError, reason
from reconciler.base.threads import BlockingCalls, in_thread
from reconciler.cgroup.directory import Hierarchy
from reconciler.incidents import cause, processes
from reconciler.incidents.cause import Reload, Traces, Verdict
from reconciler.incidents.incident import ContainerRef, Ending, Incident, Trigger, TriggerKind
from reconciler.incidents.search import Search, unseen
from reconciler.incidents.traces import (
    caller_of,
    last_reload,
    logged_reloads,
    property_changes,
    runc_saved_at,
)
from reconciler.incidents.update import IncidentUpdate
from reconciler.sources import podman, runtimes
from reconciler.sources.host import Host
from reconciler.sources.unitfiles import has_systemd

# runc saves its state, and journald stores systemd's lines, up to this long after a loss.
TRACE_TIME = 1.0
RUNC_POLL = 0.5
MAX_CALLERS = 4  # looked up for one batch, since each takes a run of journalctl

log = logging.getLogger(__name__)


class Investigator:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._calls = BlockingCalls[str, Any]()
        self._searches = BlockingCalls[ContainerRef, list[Incident | None]]()

    async def complete(self, updates: Sequence[IncidentUpdate], *, may_wait: bool) -> list[IncidentUpdate]:
        """Returns the updates in order, except those that report an exit that has not happened."""
        if not updates:
            return []
        found = await self._with_processes(updates)
        new = [update for update in found if update.circumstances]
        verdicts = iter(await self._verdicts(new, may_wait=may_wait))
        return [_with_verdict(each, next(verdicts)) if each.circumstances else each for each in found]

    @property
    def _seconds(self) -> float:
        return self._host.config.source_timeout

    async def _with_processes(self, updates: Sequence[IncidentUpdate]) -> list[IncidentUpdate]:
        """Each container is searched apart, so that a crowded one cannot hide a neighbour's processes."""
        groups: dict[ContainerRef, list[IncidentUpdate]] = {}
        for update in updates:
            groups.setdefault(update.incident.subject, []).append(update)
        proc, within = self._host.config.paths.proc, self._host.hierarchies
        calls = {subject: partial(_search, proc, within, subject, own) for subject, own in groups.items()}
        results = {}
        for subject, found in (await self._searches.run(calls, self._seconds)).items():
            if isinstance(found, Exception):
                log.warning("cannot look for the processes of %s: %s", subject.label, reason(found))
                found = [_without_search(update) for update in groups[subject]]
            results[subject] = iter(found)
        completed = ((update, next(results[update.incident.subject])) for update in updates)
        return [_with_later_opens(update, incident) for update, incident in completed if incident]

    async def _verdicts(self, updates: Sequence[IncidentUpdate], *, may_wait: bool) -> list[Verdict]:
        if not updates:
            return []
        verdicts, is_final = await self._judge(updates)
        lost_at = max(update.incident.lost_at for update in updates)
        while may_wait and (pause := _pause(verdicts, lost_at, is_final=is_final)):
            await asyncio.sleep(pause)
            again, is_final = await self._judge(updates)
            # A later runtime update overwrites the evidence of an earlier one, so keep a known cause.
            verdicts = [
                old if new.trigger.kind == TriggerKind.UNKNOWN and not old.awaits_runc else new
                for old, new in zip(verdicts, again, strict=True)
            ]
        reloads = dict.fromkeys(v.reload for v in verdicts if v.reload and v.reload.may_name_caller)
        named = {reload: await self._trigger_with_caller(reload) for reload in list(reloads)[:MAX_CALLERS]}
        return [v._replace(trigger=named.get(v.reload, v.trigger)) if v.reload else v for v in verdicts]

    async def _judge(self, updates: Sequence[IncidentUpdate]) -> tuple[list[Verdict], bool]:
        """Finds each incident's cause. Also returns whether all of the evidence has been written yet."""
        subjects = {update.incident.subject for update in updates}
        read = await self._calls.run_one("traces", partial(self._read_traces, subjects), self._seconds)
        if isinstance(read, Exception):
            unknown = Verdict(Trigger(detail=f"the evidence of the cause cannot be read: {reason(read)}"))
            return [unknown] * len(updates), True
        has_systemd, last_reload, traces = read
        known = [(update.incident, _circumstances(update), _step(update)) for update in updates]
        since = [
            cause.earliest_trace(incident, facts) - max(step, 0)
            for incident, facts, step in known
            if facts.by_systemd
        ]
        reloads: list[Reload] = []
        is_final = True
        if since and has_systemd:
            reloads, is_final = await self._reloads(min(since), last_reload)
        verdicts, is_complete = await in_thread(partial(_find_causes, known, traces, reloads))
        return verdicts, is_final and is_complete

    def _read_traces(
        self, subjects: set[ContainerRef]
    ) -> tuple[bool, Reload | None, dict[ContainerRef, Traces]]:
        paths = self._host.config.paths
        changes = {each: property_changes(paths, each.cgroup) for each in subjects}
        # This reads every process, so it is done only after a change of resources. It comes before the
        # state files are read, so that a runc that ends meanwhile is seen in one or the other.
        is_needed = any(
            not c.name.startswith("Device") and _is_recent(c.at) for c in chain(*changes.values())
        )
        running_runcs = list(runtimes.runc_start_times(paths.proc)) if is_needed else []
        traces = {
            each: Traces(
                (),
                changes[each],
                runc_saved_at(paths, each.id),
                podman.spec_written_at(paths, each.id),
                running_runcs,
            )
            for each in subjects
        }
        return has_systemd(paths), last_reload(paths), traces

    async def _reloads(self, since: float, last: Reload | None) -> tuple[list[Reload], bool]:
        """Returns the systemd reloads since that time, and whether the journal already has the latest one."""
        if last and last.at < since:
            return [], True
        try:
            logged = await logged_reloads(self._host.config.paths, since, self._seconds)
        except UnreadableError as error:
            log.debug("%s", error)
            return [last] if last else [], True
        if not last or (logged and logged[-1].at > last.at - cause.SLACK):
            return logged, True
        return [*logged, last], False

    async def _trigger_with_caller(self, reload: Reload) -> Trigger:
        caller = None
        with suppress(UnreadableError):
            caller = await caller_of(self._host.config.paths, reload, self._seconds)
        return cause.reload_trigger(reload, *caller or ())


def _search(
    proc: str, within: tuple[Hierarchy, ...], subject: ContainerRef, updates: Sequence[IncidentUpdate]
) -> list[Incident | None]:
    """Each incident with its processes, or None for one that reports an exit that has not happened."""
    search, incidents = Search(proc, within, subject), [update.incident for update in updates]
    starts = [each.earliest_start for each in incidents if each.is_restored and not each.is_observed]
    inferred = list(search.active_since(min(starts))) if starts else []
    found: list[Incident | None] = []
    for update, incident in zip(updates, incidents, strict=True):
        if incident.ending == Ending.EXITED and not processes.has_exited(proc, within, subject):
            found.append(None)
            continue
        description = update.tracked and update.tracked.state.description
        refusals = search.by_the_loss(update.refusals, description.subgroup if description else "")
        named = chain(
            incident.processes, inferred if incident.is_restored else (), map(search.refused, refusals)
        )
        found.append(incident.with_processes(named))
    return found


def _without_search(update: IncidentUpdate) -> Incident | None:
    incident = update.incident
    return None if incident.ending == Ending.EXITED else incident.with_processes(map(unseen, update.refusals))


def _with_later_opens(update: IncidentUpdate, incident: Incident) -> IncidentUpdate:
    if update.log:
        incident = incident._replace(processes=tuple(map(update.log.with_later_opens, incident.processes)))
    return update._replace(incident=incident)


def _is_recent(unix_time: float) -> bool:
    return time.time() - unix_time < 2 * cause.RUNC_UPDATE_TIME


def _pause(verdicts: Sequence[Verdict], lost_at: float, *, is_final: bool) -> float:
    """How many seconds to wait for more evidence before judging again. 0 if the verdicts stand."""
    age = clock.since_boot() - lost_at
    if any(verdict.awaits_runc for verdict in verdicts) and age < cause.RUNC_UPDATE_TIME:
        return RUNC_POLL
    return 0 if is_final else max(TRACE_TIME - age, 0)


def _find_causes(
    known: Sequence[tuple[Incident, cause.Circumstances, float]],
    traces: Mapping[ContainerRef, Traces],
    reloads: Sequence[Reload],
) -> tuple[list[Verdict], bool]:
    """Returns the verdicts, and whether they hold even if runc has yet to save its state file."""
    verdicts, is_complete = [], True
    for incident, facts, step in known:
        own = traces[incident.subject]._replace(reloads=reloads)
        own = cause.by_todays_clock(own, incident.booted_at, step, incident.booted_at + clock.since_boot())
        verdicts.append(cause.verdict(incident, facts, own))
        is_settled = verdicts[-1].trigger.kind in (TriggerKind.DAEMON_RELOAD, TriggerKind.RUNTIME_UPDATE)
        is_complete &= is_settled or own.saved_at is None or not facts.is_timed
    return verdicts, is_complete


def _circumstances(update: IncidentUpdate) -> cause.Circumstances:
    """Adds the runc version, which becomes known only after the container's first check."""
    assert update.circumstances
    is_old_runc = bool(update.tracked and update.tracked.state.is_old_runc)
    return update.circumstances._replace(is_old_runc=is_old_runc)


def _step(update: IncidentUpdate) -> float:
    """How far the clock was set between the container's start and the incident."""
    description = update.tracked and update.tracked.state.description
    return update.incident.booted_at - description.booted_at if description and description.booted_at else 0.0


def _with_verdict(update: IncidentUpdate, verdict: Verdict) -> IncidentUpdate:
    incident = update.incident._replace(trigger=verdict.trigger)
    if verdict.lost_by:
        lost_at = min(incident.lost_at, verdict.lost_by - incident.booted_at)
        incident = incident._replace(lost_at=max(lost_at, incident.good_at))
    return update._replace(incident=incident)
