"""The reports on containers, as tables."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from reconciler.base.clock import local_time
from reconciler.base.text import is_cut_short
from reconciler.core.nodes import gpu_minors
from reconciler.core.status import LOST_BEFORE, State
from reconciler.output import risk
from reconciler.output.incident_table import last_incidents
from reconciler.output.report import ContainerReport, FindingReport, Report
from reconciler.output.screen import NOTHING, Cell, Screen, counted

if TYPE_CHECKING:
    from reconciler.output.status import ContainerSummary, StatusReport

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
# By `at_risk` and `needs_reconciler`.
_PROTECTED: dict[tuple[bool | None, bool | None], tuple[str, str]] = {
    **{(True, needs): ("no, at risk", "yellow") for needs in (True, False, None)},
    **{(None, needs): ("unknown", "") for needs in (True, False, None)},
    (False, True): ("by reconciler", ""),
    (False, False): ("not needed", ""),
    (False, None): ("yes", ""),
}
# By the start of `evidence`. For the other sources, the runtime's name says it best.
_GIVERS = {"checkpoint": "kubelet", "hook": "runtime hook", "config": "config file", "none": NOTHING}
_ABSENT = ("no-kubelet", "no-docker")
# Where the rest is, if a finding's message ends its list with "and 3 more".
_FULL_LISTS = {
    "drift": "`reconciler explain NAME` lists every device.",
    "repair-failed": "`reconciler explain NAME` lists every device.",
    "excess-access": "With `--output json`, `excess` lists every device.",
    "unproven-devices": "With `--output json`, `in_doubt` lists every device.",
    "restart-application": "`reconciler history --output json` lists every process.",
}


def _gpus(numbers: Iterable[str]) -> list[str]:
    """Names GPUs by device node, because a bare minor could be mistaken for the index that `--gpus` takes."""
    return [f"nvidia{minor}" for minor in gpu_minors(numbers)]


def _missing(state: State, count: int) -> str:
    if state in (State.UNKNOWN, State.IGNORED):
        return "unknown"
    return counted(count, "device") if count else "none"


def _protected(container: "ContainerReport | ContainerSummary") -> tuple[str, str]:
    return _PROTECTED[container.at_risk, container.needs_reconciler]


def _giver(container: ContainerReport) -> str:
    return _GIVERS.get(container.evidence.partition(":")[0], container.runtime)


def _audit_row(container: ContainerReport) -> list[Cell]:
    isolated = _gpus(device.number for device in container.devices if device.isolated)
    gpus = ",".join(gpu + " (isolated)" * (gpu in isolated) for gpu in _gpus(container.expected))
    return [
        container.label,
        (container.state, _STYLES[container.state]),
        gpus or NOTHING,
        _missing(container.state, len(container.missing)),
        _protected(container),
        _giver(container),
    ]


def audit(report: Report, advice: str) -> None:
    """`advice` says what to do about the containers that are at risk."""
    screen = Screen()
    if report.containers:
        headers = ["CONTAINER", "STATE", "GPUS", "MISSING", "PROTECTED", "GIVEN BY"]
        screen.table(headers, map(_audit_row, report.containers))
        screen.say()
    _findings(screen, report.findings)
    _summary(screen, report, advice)


def _summary(screen: Screen, report: Report, advice: str) -> None:
    states = Counter(container.state for container in report.containers)
    _count(screen, states, sum(bool(container.at_risk) for container in report.containers), advice)
    if absent := [finding.message for finding in report.findings if finding.code in _ABSENT]:
        screen.say(f"On this node {' and '.join(absent)}.")


def _count(screen: Screen, states: Mapping[State, int], at_risk: int, advice: str) -> None:
    counts = ", ".join(f"{states[state]} {state}" for state in State if states.get(state))
    screen.say(f"GPU containers: {counts}." if counts else "No container holds a GPU.")
    if at_risk:
        screen.say((f"{at_risk} of {sum(states.values())} at risk: {risk.WHAT} {advice}", "yellow"))


def _findings(screen: Screen, findings: Sequence[FindingReport]) -> None:
    """Groups the findings that have the same hint, and prints the hint once below them."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for finding in findings:
        if finding.code not in _ABSENT:
            groups.setdefault((finding.severity, finding.code, finding.hint), []).append(finding.message)
    for (severity, code, hint), messages in groups.items():
        screen.say((severity, _STYLES[severity]), " ", (code, "bold"))
        rows = [*(("-", message) for message in messages), (">", hint)]
        if code in _FULL_LISTS and any(map(is_cut_short, messages)):
            rows.append((">", _FULL_LISTS[code]))
        screen.pairs(rows, 2)
        screen.say()


def explanation(report: Report, advice: str) -> None:
    """`advice` is for a container that has its GPUs, but is at risk."""
    screen = Screen()
    for container in report.containers:
        screen.say((f"{container.label}: {container.state}", f"bold {_STYLES[container.state]}"))
        _facts(screen, container)
        _devices(screen, container)
        _refusals(screen, container)
        last_incidents(screen, [each for each in report.incidents or () if each.id == container.id])
    _findings(screen, report.findings)
    if all(finding.code in _ABSENT for finding in report.findings):
        risks = {container.risk for container in report.containers if container.at_risk}
        if risks == {LOST_BEFORE.reason}:
            screen.say(
                "Nothing to do while the daemon runs. It cannot prevent the next loss, but repairs it."
            )
        else:
            screen.say(f"The container is at risk: {risk.WHAT} {advice}" if risks else "Nothing to do.")


def _facts(screen: Screen, container: ContainerReport) -> None:
    protected = f"{_protected(container)[0]}: {container.risk}"
    if container.needs_reconciler and not container.at_risk:
        protected += "; it would be at risk if it were started the same way without the reconciler"
    detail = container.evidence.partition(": ")[2]
    facts = {
        "id": container.id,
        "runtime": container.runtime,
        "cgroup": container.cgroup,
        "given by": detail and f"{_giver(container)}: {detail}",
        "protected": protected,
        "ignored": container.ignored_because,
        "released": " ".join(container.released),
        "restarts": "it asks for its refused processes to be restarted" * container.asks_for_restart,
    }
    gpus = (device for device in container.devices if device.pci_address)
    named = [("GPU", f"{gpu.path} is {gpu.uuid or 'the GPU'} at {gpu.pci_address}") for gpu in gpus]
    screen.pairs(((key, value) for key, value in (*facts.items(), *named) if value), 2)
    screen.say()


def _devices(screen: Screen, container: ContainerReport) -> None:
    if not container.devices:
        return
    rows: list[list[Cell]] = []
    deniers: dict[str, list[str]] = {}
    for device in container.devices:
        access = {True: ("allowed", "green"), False: ("denied", "red"), None: ("unknown", "")}[device.allowed]
        rows.append([device.path, device.number, access, device.evidence + "; isolated" * device.isolated])
        if device.denied_by:
            deniers.setdefault(device.denied_by, []).append(device.number)
    screen.table(["DEVICE", "NUMBER", "ACCESS", "WHY IT SHOULD HAVE IT"], rows, 2)
    screen.say()
    for denier, numbers in deniers.items():
        screen.pairs([("denied", " ".join(numbers)), ("by", denier)], 2)
        screen.say()


def _refusals(screen: Screen, container: ContainerReport) -> None:
    if not container.refusals:
        return
    rows = (
        [
            local_time(each.at),
            (each.path or each.number) + " (not expected)" * (not each.is_expected),
            str(each.pid or NOTHING),
            str(each.container_pid or NOTHING),
            each.command,
        ]
        for each in container.refusals
    )
    screen.table(["REFUSED", "DEVICE", "PID", "PID INSIDE", "COMMAND"], rows, 2)
    screen.say()


def diagnosis(report: Report, advice: str) -> None:
    screen = Screen()
    words = {key: key.replace("_", " ") for key in report.node} | {"lasting_cure": "permanent fix"}
    screen.pairs(((words[key], value) for key, value in report.node.items()), style="bold")
    screen.say()
    _findings(screen, report.findings)
    _summary(screen, report, advice)


def status(report: "StatusReport") -> None:
    screen, daemon, containers = Screen(), report.daemon, report.summaries
    mode = "repairs and prevents" if daemon.prevent else "repairs, with prevention off"
    place = "in a pod" if daemon.runs_in == "pod" else "on the host"
    down = [source for source, is_up in report.sources.items() if not is_up]
    facts = {
        "daemon": f"{daemon.version} {place}, running since {local_time(daemon.started_at)}",
        "mode": "dry run: losses are reported, but not repaired" if daemon.dry_run else mode,
        "last full check": local_time(daemon.swept_at) if daemon.swept_at else "not finished yet",
        "sources": f"down: {', '.join(down)}" if down else "all up",
        "observer": _observer(report),
        "restarts": _restarts(report),
        "safe to uninstall": _uninstall_answer(report),
    }
    screen.pairs(facts.items(), style="bold")
    screen.say()
    if containers:
        screen.table(
            ["CONTAINER", "STATE", "MISSING", "PROTECTED", "TO RESTART"], map(_status_row, containers)
        )
        screen.say()
    _findings(screen, report.findings)
    advice = risk.of_daemon(dry_run=daemon.dry_run, prevent=daemon.prevent)
    _count(screen, report.totals.states, sum(bool(each.at_risk) for each in containers), advice)
    if report.detail == "summary":
        screen.say("This is only a summary. Full details need root, and a writable paths.history.")


def _status_row(container: "ContainerSummary") -> list[Cell]:
    to_restart = container.processes_needing_restart
    return [
        container.label,
        (container.state, _STYLES[container.state]),
        _missing(container.state, container.missing_devices),
        _protected(container),
        (counted(to_restart, "process", "es"), "red") if to_restart else "none",
    ]


def _observer(report: "StatusReport") -> str:
    if report.daemon.observer:
        return "attached: it sees each process that is refused a GPU"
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
