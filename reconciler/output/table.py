"""Each command's report, as tables. Times are local, as journalctl's are."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from math import inf
from typing import TYPE_CHECKING

from rich.text import Text

from reconciler.base import clock
from reconciler.base.text import first_of, printable
from reconciler.core.status import LOST_BEFORE, State
from reconciler.incidents.incident import Ending, TriggerKind
from reconciler.output.report import (
    ContainerReport,
    FindingReport,
    HistoryReport,
    IncidentReport,
    ProcessReport,
    Report,
)
from reconciler.output.screen import YES_NO, Cell, Screen, grid, header, pairs, plain

_STYLES: dict[str, str] = {
    State.OK: "green",
    State.REPAIRED: "cyan",
    State.DRIFTED: "red",
    State.FAILED: "bold red",
    State.UNKNOWN: "yellow",
    State.IGNORED: "dim",
    "error": "red",
    "warning": "yellow",
    "info": "dim",
}
PROTECT = (
    "The container is at risk of losing its GPUs. The daemon repairs each loss. If the risk is from its "
    "systemd unit, the daemon or `reconciler once` also prevents the loss."
)
UNPROTECTED = (
    "The container is at risk of losing its GPUs, and the config sets prevent = false. The daemon repairs "
    "each loss."
)
_NEEDS = {
    True: "yes: the container would be at risk if it were started the same way without the reconciler",
    False: "no: the container keeps its GPUs without the reconciler",
    None: "?",
}
_ABSENT = ("no-kubelet", "no-docker")


_AUDIT_HEADER = header("CONTAINER", "STATE", "GPUS", "MISSING", "AT RISK", "EVIDENCE")

_ENDING_STYLES = {Ending.ONGOING: "red", Ending.EXITED: "yellow"}
_MAX_NAMED = 3

if TYPE_CHECKING:
    from reconciler.output.status import StatusReport


def _gpus(numbers: Iterable[str]) -> list[str]:
    """Names GPUs by device node, because a bare minor could be mistaken for the index that `--gpus` takes."""
    minors = (number.partition(":") for number in numbers)
    return [f"nvidia{minor}" for major, _, minor in minors if major == "195" and int(minor) < 254]


def _audit_row(container: ContainerReport) -> list[Cell]:
    isolated = _gpus(device.number for device in container.devices if device.isolated)
    gpus = ",".join(gpu + " (isolated)" * (gpu in isolated) for gpu in _gpus(container.expected))
    was_read = container.state not in (State.UNKNOWN, State.IGNORED)
    return [
        (printable(container.label), ""),
        (container.state, _STYLES[container.state]),
        (gpus or "-", ""),
        (f"{len(container.missing)} of {len(container.expected)}" if was_read else "?", ""),
        (YES_NO[container.at_risk], ""),
        (container.evidence.partition(":")[0], ""),
    ]


def audit(report: Report) -> None:
    console = Screen()
    if report.containers:
        console.show_rows([_AUDIT_HEADER, *map(_audit_row, report.containers)])
        console.print()
    _findings(console, report.findings)
    console.print(_summary(report))


def _count(states: Mapping[State, int]) -> str:
    counts = ", ".join(f"{states[state]} {state}" for state in State if states.get(state))
    return f"GPU containers: {counts}." if counts else "No container holds a GPU."


def _summary(report: Report) -> str:
    text = _count(Counter(container.state for container in report.containers))
    absent = [finding.message for finding in report.findings if finding.code in _ABSENT]
    return f"{text}\nOn this node {' and '.join(absent)}." if absent else text


def _findings(console: Screen, findings: Sequence[FindingReport]) -> None:
    """Groups the findings that have the same hint, and prints the hint once below them."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for finding in findings:
        if finding.code not in _ABSENT:
            groups.setdefault((finding.severity, finding.code, finding.hint), []).append(finding.message)
    for (severity, code, hint), messages in groups.items():
        console.print(Text.assemble((severity, _STYLES[severity]), " ", (code, "bold")))
        rows = [*((plain("-"), plain(message)) for message in messages), (plain(">"), plain(hint))]
        console.show(pairs(rows), 2)
        console.print()


def explanation(report: Report, protect: str = PROTECT) -> None:
    """`protect` is the advice for a container that has its GPUs, but is at risk."""
    console = Screen()
    for container in report.containers:
        console.print(
            Text.assemble(plain(container.label, "bold"), ": ", (container.state, _STYLES[container.state]))
        )
        facts = {
            "id": container.id,
            "runtime": container.runtime,
            "cgroup": container.cgroup,
            "evidence": container.evidence,
            "at risk": f"{YES_NO[container.at_risk]}: {container.risk}",
            "needs reconciler": _NEEDS[container.needs_reconciler] if container.expected else None,
            "ignored": container.ignored_because,
            "released": " ".join(container.released),
            "restarts": "it asks for its refused processes to be restarted" * container.asks_for_restart,
        }
        gpus = (device for device in container.devices if device.pci_address)
        named = [("GPU", f"{gpu.path} is {gpu.uuid or 'the GPU'} at {gpu.pci_address}") for gpu in gpus]
        rows = ((plain(key), plain(value)) for key, value in (*facts.items(), *named) if value)
        console.show(pairs(rows), 2, whole_rows=True)
        console.print()
        _devices(console, container)
        _refusals(console, container)
        last_incidents(console, [each for each in report.incidents or () if each.id == container.id])
    _findings(console, report.findings)
    if all(finding.code in _ABSENT for finding in report.findings):
        risks = {container.risk for container in report.containers if container.at_risk}
        if risks == {LOST_BEFORE.reason}:
            protect = "Nothing to do while the daemon runs. It cannot prevent the next loss, but repairs it."
        advice = grid("")
        advice.add_row(plain(protect if risks else "Nothing to do."))
        console.show(advice)


def _devices(console: Screen, container: ContainerReport) -> None:
    if not container.devices:
        return
    table = grid("DEVICE", "NUMBER", "ACCESS", "EVIDENCE")
    deniers: dict[str, list[str]] = {}
    for device in container.devices:
        access = {True: ("allowed", "green"), False: ("denied", "red"), None: ("?", "")}[device.allowed]
        evidence = device.evidence + "; isolated" * device.isolated
        table.add_row(plain(device.path), plain(device.number), plain(*access), plain(evidence))
        if device.denied_by:
            deniers.setdefault(device.denied_by, []).append(device.number)
    console.show(table, 2, whole_rows=True)
    console.print()
    for denier, numbers in deniers.items():
        rows = [(plain("denied"), plain(" ".join(numbers))), (plain("by"), plain(denier))]
        console.show(pairs(rows), 2, whole_rows=True)
        console.print()


def _refusals(console: Screen, container: ContainerReport) -> None:
    if not container.refusals:
        return
    table = grid("REFUSED", "DEVICE", "PID", "INSIDE", "COMMAND")
    for each in container.refusals:
        device = (each.path or each.number) + " (not expected)" * (not each.is_expected)
        cells = (
            local_time(each.at),
            device,
            str(each.pid or "-"),
            str(each.container_pid or "-"),
            each.command,
        )
        table.add_row(*map(plain, cells))
    console.show(table, 2, whole_rows=True)
    console.print()


def diagnosis(report: Report) -> None:
    console = Screen()
    console.show(
        pairs((plain(key.replace("_", " "), "bold"), plain(value)) for key, value in report.node.items())
    )
    console.print()
    _findings(console, report.findings)
    console.print(_summary(report))


def status(report: "StatusReport") -> None:
    console, daemon, totals = Screen(), report.daemon, report.totals
    mode = "repairs and prevents" if daemon.prevent else "repairs, with prevention off"
    place = "in a pod" if daemon.runs_in == "pod" else "on the host"
    down = [source for source, is_up in report.sources.items() if not is_up]
    facts = {
        "daemon": f"{daemon.version} {place}, running since {local_time(daemon.started_at)}",
        "mode": "dry run: losses are reported, but not repaired" if daemon.dry_run else mode,
        "last sweep": local_time(daemon.swept_at) if daemon.swept_at else "not finished yet",
        "sources": f"down: {', '.join(down)}" if down else "all up",
        "observer": _observer(report),
        "restarts": _restarts(report),
        "safe to uninstall": _uninstall_answer(report),
    }
    console.show(pairs((plain(key, "bold"), plain(value)) for key, value in facts.items()), whole_rows=True)
    console.print()
    rows = [
        [
            (printable(each.label), ""),
            (each.state, _STYLES[each.state]),
            (str(each.missing_devices) if each.state not in (State.UNKNOWN, State.IGNORED) else "?", ""),
            (YES_NO[each.at_risk], ""),
            (YES_NO[each.needs_reconciler], ""),
            (str(each.processes_needing_restart), "red" if each.processes_needing_restart else ""),
        ]
        for each in report.summaries
    ]
    if rows:
        console.show_rows(
            [header("CONTAINER", "STATE", "MISSING", "AT RISK", "NEEDS RECONCILER", "TO RESTART"), *rows]
        )
        console.print()
    _findings(console, report.findings)
    console.print(_count(totals.states))
    if report.detail == "summary":
        console.print("This is only a summary. Full details need root, and a writable paths.history.")


def _observer(report: "StatusReport") -> str:
    if report.daemon.observer:
        return "attached"
    why = report.daemon.no_observer_because or "this release has none"
    return f"none, because {why}; the processes that a loss hurt are inferred"


def _restarts(report: "StatusReport") -> str:
    daemon = report.daemon
    if not daemon.restarts:
        return f"none: {daemon.no_restarts_because or 'this release has none'}"
    return "none in a dry run" if daemon.dry_run else "of refused processes, in containers that ask for that"


def _uninstall_answer(report: "StatusReport") -> str:
    totals = report.totals
    if totals.needing_reconciler:
        return f"no: {totals.needing_reconciler} container(s) would be at risk without the reconciler"
    if totals.not_assessed:
        return f"cannot tell: {totals.not_assessed} container(s) could not be assessed"
    if report.exit_status:
        return "cannot tell: the daemon is starting, a source is down, or a container lacks devices"
    if not any(totals.states.values()):
        return "cannot tell: no GPU container is running"
    return "yes, for the containers that run now and for others that are started the same way"


def history(report: HistoryReport) -> None:
    with_causes(Screen(), report.incidents)


def local_time(rfc3339: str) -> str:
    return f"{datetime.fromisoformat(rfc3339).astimezone():%Y-%m-%d %H:%M:%S}"


def _outage(incident: IncidentReport) -> str:
    shortest, longest = incident.outage_seconds, incident.outage_seconds_at_most
    if incident.state == Ending.ONGOING:
        return f"{clock.duration(shortest)} so far"
    return clock.duration_between(shortest, inf if longest is None else longest)


def _lost(incident: IncidentReport) -> str:
    return local_time(incident.lost_at) if incident.lost_at_is_exact else f"by {local_time(incident.lost_at)}"


def _state(incident: IncidentReport) -> Cell:
    repeats = f" (+{incident.repeats})" if incident.repeats else ""
    return incident.state + repeats, _ENDING_STYLES.get(incident.state, "")


def _hurt(incident: IncidentReport) -> str:
    """The running processes come first. A doubtful one that has ended matters only if we ended it."""
    possible = (each for each in incident.possible_processes if each.is_running or each.signals)
    names = [_process(each) for each in incident.processes if each.is_running]
    names += [f"{_process(each)}?" for each in possible]
    names += [_process(each) for each in incident.processes if not each.is_running]
    unlisted = f" (+{incident.unlisted_processes} not listed)" if incident.unlisted_processes else ""
    is_inferred = incident.named_by == "inference" and incident.restored_at
    return (first_of(names, _MAX_NAMED) or "-") + unlisted + " [inferred]" * bool(is_inferred)


def _process(process: ProcessReport) -> str:
    facts = [printable(process.command)]
    if process.container_pid not in (None, process.pid):
        facts.append(f"{process.container_pid} inside")
    if process.signals or not process.is_running:
        facts.append(process.signals[-1].signal if process.signals else "ended")
    return f"{process.pid} ({', '.join(facts)})" if process.pid else f"({', '.join(facts)})"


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
                (_hurt(incident), ""),
            ]
        )
    console.show_rows([header("LOST", "CONTAINER", "OUTAGE", "STATE", "TRIGGER", "PROCESSES"), *rows])
    console.print()
    lines = (f"[{number}] {_cause(affected)}" for number, affected in causes.values())
    console.print(plain("").join(plain(line) + "\n" for line in lines), soft_wrap=True, end="")


def _cause(affected: Sequence[IncidentReport]) -> str:
    trigger, containers = affected[0].trigger, len({incident.id for incident in affected})
    if trigger.kind == TriggerKind.UNKNOWN or not trigger.at:
        return f"For {len(affected)} incident(s), {trigger.detail}."
    count = f" This affected {containers} of the containers above." if containers > 1 else ""
    return f"At {local_time(trigger.at)}, {trigger.detail}.{count}"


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
