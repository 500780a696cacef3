"""Incidents and their summary, as tables."""

from collections.abc import Sequence
from math import inf

from reconciler.base import clock
from reconciler.base.clock import local_time
from reconciler.base.text import first_of
from reconciler.incidents.incident import Ending, TriggerKind
from reconciler.output.report import IncidentReport, ProcessReport
from reconciler.output.screen import NOTHING, Cell, Screen, counted
from reconciler.output.summary import HistoryReport, Outages, Summary

_ENDING_STYLES = {Ending.ONGOING: "red", Ending.EXITED: "yellow"}
_MAX_NAMED = 3


def history(report: HistoryReport, *, only_summary: bool) -> None:
    screen = Screen()
    if not report.incidents:
        screen.say("No incidents.")
    elif only_summary:
        _summary(screen, report.summary)
    else:
        _with_causes(screen, report.incidents)
        if len(report.incidents) > 1:
            screen.say()
            _summary(screen, report.summary)


def last_incidents(screen: Screen, incidents: Sequence[IncidentReport]) -> None:
    if not incidents:
        return
    rows = (
        [_lost(each), _outage(each), _state(each), f"{each.trigger.kind}: {each.trigger.detail}"]
        for each in incidents
    )
    screen.table(["LOST", "OUTAGE", "STATE", "TRIGGER"], rows, 2)
    screen.say()


def _with_causes(screen: Screen, incidents: Sequence[IncidentReport]) -> None:
    """One row for each incident, and then one line for each cause."""
    causes: dict[object, tuple[int, list[IncidentReport]]] = {}
    rows = []
    for each in incidents:
        trigger = each.trigger
        number, affected = causes.setdefault(
            (trigger.kind, trigger.at, trigger.detail), (len(causes) + 1, [])
        )
        affected.append(each)
        rows.append(
            [_lost(each), each.label, _outage(each), _state(each), f"{trigger.kind} [{number}]", _hurt(each)]
        )
    screen.table(["LOST", "CONTAINER", "OUTAGE", "STATE", "TRIGGER", "PROCESSES"], rows)
    screen.say()
    for number, affected in causes.values():
        screen.say(f"[{number}] ", _cause(affected))
    if any(map(_is_inferred, incidents)):
        screen.say("[inferred] ", "The list is an estimate, because not every refusal was seen.")
    if any(each.repeats for each in incidents):
        screen.say("(+N) ", "That many later losses are merged into the row, without their lengths.")
    if any(len(_processes(each)) > _MAX_NAMED for each in incidents):
        screen.say("Add `--output json` for the rest of the processes.")


def _outage(incident: IncidentReport) -> str:
    is_ongoing = incident.state == Ending.ONGOING
    return _length(incident.outage_seconds, incident.outage_seconds_at_most, is_ongoing=is_ongoing)


def _length(least: float, most: float | None, *, is_ongoing: bool) -> str:
    if is_ongoing:
        return f"{clock.duration(least)} so far"
    return clock.duration_between(least, inf if most is None else most)


def _lost(incident: IncidentReport) -> str:
    return local_time(incident.lost_at) if incident.lost_at_is_exact else f"by {local_time(incident.lost_at)}"


def _state(incident: IncidentReport) -> Cell:
    repeats = f" (+{incident.repeats})" if incident.repeats else ""
    return incident.state + repeats, _ENDING_STYLES.get(incident.state, "")


def _is_inferred(incident: IncidentReport) -> bool:
    return incident.named_by == "inference" and bool(incident.restored_at)


def _hurt(incident: IncidentReport) -> str:
    unlisted = f" (+{incident.unlisted_processes} not recorded)" if incident.unlisted_processes else ""
    text = first_of(_processes(incident), _MAX_NAMED) + unlisted
    return f"{text or 'none'} [inferred]" if _is_inferred(incident) else text or NOTHING


def _processes(incident: IncidentReport) -> list[str]:
    """The running processes come first. A doubtful one that has ended matters only if we ended it."""
    possible = (each for each in incident.possible_processes if each.is_running or each.signals)
    names = [_process(each) for each in incident.processes if each.is_running]
    names += [f"maybe {_process(each)}" for each in possible]
    return names + [_process(each) for each in incident.processes if not each.is_running]


def _process(process: ProcessReport) -> str:
    facts = [process.command]
    if process.container_pid not in (None, process.pid):
        facts.append(f"{process.container_pid} inside")
    if process.signals or not process.is_running:
        facts.append(process.signals[-1].signal if process.signals else "ended")
    return f"{process.pid} ({', '.join(facts)})" if process.pid else f"({', '.join(facts)})"


def _cause(affected: Sequence[IncidentReport]) -> str:
    trigger, containers = affected[0].trigger, len({incident.id for incident in affected})
    if trigger.kind == TriggerKind.UNKNOWN or not trigger.at:
        return f"For {counted(len(affected), 'incident')}, {trigger.detail}."
    count = f" This affected {containers} of the containers above." if containers > 1 else ""
    return f"At {local_time(trigger.at)}, {trigger.detail}.{count}"


def _summary(screen: Screen, summary: Summary) -> None:
    figures = ["INCIDENTS", "TOTAL OUTAGE", "LONGEST"]
    screen.table(
        ["TRIGGER", "CONTAINERS", *figures],
        ([each.trigger, str(each.containers), *_figures(each)] for each in summary.by_trigger),
    )
    screen.say()
    screen.table(
        ["CONTAINER", *figures, "TRIGGERS"],
        ([each.label, *_figures(each), ", ".join(each.triggers)] for each in summary.by_container),
    )
    screen.say()
    _, total, longest = _figures(summary)
    ongoing = f", {summary.ongoing} ongoing" if summary.ongoing else ""
    screen.say(
        f"{counted(summary.incidents, 'incident')} in {counted(summary.containers, 'container')}{ongoing}. "
        f"Total outage: {total}. Longest: {longest}."
    )


def _figures(outages: Outages) -> tuple[str, str, str]:
    is_ongoing = bool(outages.ongoing)
    return (
        str(outages.incidents),
        _length(outages.outage_seconds, outages.outage_seconds_at_most, is_ongoing=is_ongoing),
        _length(
            outages.longest_outage_seconds, outages.longest_outage_seconds_at_most, is_ongoing=is_ongoing
        ),
    )
