"""Incidents as tables, for `history` and `explain`. Times are local, as journalctl's are."""

from collections.abc import Sequence
from datetime import datetime
from math import inf

from reconciler.base import clock
from reconciler.base.text import first_of, printable
from reconciler.core.incident import Ending, TriggerKind
from reconciler.output.incidents import IncidentReport, ProcessReport
from reconciler.output.screen import Cell, Screen, grid, header, plain

_STYLES = {Ending.ONGOING: "red", Ending.EXITED: "yellow"}
_MAX_NAMED = 3


def local(rfc3339: str) -> str:
    return f"{datetime.fromisoformat(rfc3339).astimezone():%Y-%m-%d %H:%M:%S}"


def _outage(incident: IncidentReport) -> str:
    shortest, longest = incident.outage_seconds, incident.outage_seconds_at_most
    if incident.state == Ending.ONGOING:
        return f"{clock.duration(shortest)} so far"
    return clock.duration_between(shortest, inf if longest is None else longest)


def _lost(incident: IncidentReport) -> str:
    return local(incident.lost_at) if incident.lost_at_is_exact else f"by {local(incident.lost_at)}"


def _state(incident: IncidentReport) -> Cell:
    repeats = f" (+{incident.repeats})" if incident.repeats else ""
    return incident.state + repeats, _STYLES.get(incident.state, "")


def _to_restart(incident: IncidentReport) -> str:
    def named(processes: Sequence[ProcessReport], suffix: str) -> list[str]:
        return [f"{each.pid} ({printable(each.command)}){suffix}" for each in processes if each.is_running]

    names = named(incident.processes, "") + named(incident.possible_processes, "?")
    unlisted = f" (+{incident.unlisted_processes} not listed)" if incident.unlisted_processes else ""
    return (first_of(names, _MAX_NAMED) or "-") + unlisted


def with_causes(console: Screen, incidents: Sequence[IncidentReport]) -> None:
    """One row for each incident, and then one line for each cause."""
    if not incidents:
        console.print("No incidents.")
        return
    causes: dict[object, tuple[int, list[IncidentReport]]] = {}
    rows = []
    for incident in incidents:
        trigger = incident.trigger
        number, affected = causes.setdefault(
            (trigger.kind, trigger.at, trigger.detail), (len(causes) + 1, [])
        )
        affected.append(incident)
        rows.append(
            [
                (_lost(incident), ""),
                (printable(incident.label), ""),
                (_outage(incident), ""),
                _state(incident),
                (f"{trigger.kind} [{number}]", ""),
                (_to_restart(incident), ""),
            ]
        )
    console.show_rows([header("LOST", "CONTAINER", "OUTAGE", "STATE", "TRIGGER", "RESTART"), *rows])
    console.print()
    lines = (f"[{number}] {_cause(affected)}" for number, affected in causes.values())
    console.print(plain("").join(plain(line) + "\n" for line in lines), soft_wrap=True, end="")


def _cause(affected: Sequence[IncidentReport]) -> str:
    trigger, containers = affected[0].trigger, len({incident.id for incident in affected})
    if trigger.kind == TriggerKind.UNKNOWN or not trigger.at:
        return f"For {len(affected)} incident(s), {trigger.detail}."
    count = f" This affected {containers} of the containers above." if containers > 1 else ""
    return f"At {local(trigger.at)}, {trigger.detail}.{count}"


def last_incidents(console: Screen, incidents: Sequence[IncidentReport]) -> None:
    if not incidents:
        return
    table = grid("LOST", "OUTAGE", "STATE", "TRIGGER")
    for incident in incidents:
        trigger = f"{incident.trigger.kind}: {incident.trigger.detail}"
        table.add_row(
            plain(_lost(incident)), plain(_outage(incident)), plain(*_state(incident)), plain(trigger)
        )
    for column in table.columns[:-1]:
        column.no_wrap = True
    console.show(table, 2, whole_rows=True)
    console.print()
