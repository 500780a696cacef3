"""Incidents as JSON, which is a public interface."""

from collections.abc import Iterable
from math import isfinite
from typing import Literal

from pydantic import BaseModel

from reconciler.base.clock import rfc3339
from reconciler.core.incident import AffectedProcess, Ending, Incident, TriggerKind, affected_processes
from reconciler.output.fields import Labelled, Text


class ProcessReport(BaseModel):
    pid: int
    command: Text
    started_at: str
    is_running: bool


class TriggerReport(BaseModel):
    kind: TriggerKind
    detail: Text
    at: str | None
    caller: Text | None


class IncidentReport(Labelled, BaseModel):
    number: int
    id: Text
    name: Text
    namespace: Text | None
    pod: Text | None
    container: Text | None
    devices: list[str]
    state: Ending
    lost_at: str
    lost_at_is_exact: bool
    lost_after: str
    restored_at: str | None
    ended_at: str | None
    ended_at_is_exact: bool
    outage_seconds: float
    outage_seconds_at_most: float | None
    repair_seconds: float | None
    trigger: TriggerReport
    processes: list[ProcessReport]
    possible_processes: list[ProcessReport]
    unlisted_processes: int
    repeats: int


class HistoryReport(BaseModel):
    version: Literal[1] = 1
    incidents: list[IncidentReport]


def process_report(process: AffectedProcess, booted_at: float, *, is_running: bool = True) -> ProcessReport:
    started_at = rfc3339(booted_at + process.started_at)
    return ProcessReport(
        pid=process.pid, command=process.command, started_at=started_at, is_running=is_running
    )


def incident_report(incident: Incident, running: Iterable[AffectedProcess], now: float) -> IncidentReport:
    """`running` lists the affected processes that are still running. `now` is seconds since boot."""
    subject, trigger, booted_at = incident.subject, incident.trigger, incident.booted_at
    ended_at = None if incident.is_open else rfc3339(booted_at + incident.ended_at)
    alive = {process.key for process in running}
    processes = [
        (each.is_certain, process_report(each, booted_at, is_running=each.key in alive))
        for each in affected_processes(incident)
    ]
    return IncidentReport(
        number=incident.number,
        id=subject.id,
        name=subject.name,
        namespace=subject.namespace,
        pod=subject.pod,
        container=subject.container,
        devices=list(incident.devices),
        state=incident.ending,
        lost_at=rfc3339(booted_at + incident.lost_at),
        lost_at_is_exact=incident.is_exact,
        lost_after=rfc3339(booted_at + incident.earliest_start),
        restored_at=ended_at if incident.is_restored else None,
        ended_at=ended_at,
        ended_at_is_exact=incident.is_end_exact,
        outage_seconds=round(max(now - incident.lost_at, 0) if incident.is_open else incident.shortest, 6),
        outage_seconds_at_most=round(incident.longest, 6) if isfinite(incident.longest) else None,
        repair_seconds=incident.repair_seconds and round(incident.repair_seconds, 6),
        trigger=TriggerReport(
            kind=trigger.kind,
            detail=trigger.detail or "the start of the loss was not observed",
            at=rfc3339(trigger.at) if trigger.at else None,
            caller=trigger.caller,
        ),
        processes=[process for is_certain, process in processes if is_certain],
        possible_processes=[process for is_certain, process in processes if not is_certain],
        unlisted_processes=incident.unlisted,
        repeats=incident.repeats,
    )
