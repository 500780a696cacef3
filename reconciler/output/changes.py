"""Logs each change of a container's state once. A check that finds no change logs nothing."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence

from reconciler.base.clock import rfc3339
from reconciler.core.container import is_generated_id
from reconciler.core.devices import Driver
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Inventory
from reconciler.core.status import State, Status, restart_findings
from reconciler.entitlement import drift
from reconciler.incidents.incident import ContainerRef, Ending, Incident, TriggerKind, affected_processes
from reconciler.output.report import with_flags
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.state import ContainerState

log = logging.getLogger(__name__)

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_LOGGED_ELSEWHERE = {Code.DRIFT.code, Code.RESTART_APPLICATION.code, Code.SOURCE_DOWN.code}
# Operators match on these released messages, so their wording is fixed.
_CHANGES = {
    State.OK: (logging.INFO, "it has its devices"),
    State.REPAIRED: (logging.INFO, "restored its devices"),
    State.DRIFTED: (logging.WARNING, "it lost its devices"),
    State.FAILED: (logging.ERROR, "could not restore its devices"),
    State.UNKNOWN: (logging.WARNING, "cannot tell whether it has its devices"),
    State.IGNORED: (logging.INFO, "it is left alone"),
}


class ChangeLog:
    def __init__(self) -> None:
        self._summaries: dict[str, object] = {}  # by cgroup
        self._codes: dict[str, set[str]] = {}
        self._node: set[Finding] = set()
        self._driver: object = None

    def note(self, container: ContainerState, outcome: Outcome, incident: Incident | None = None) -> bool:
        """Returns whether the container's state changed.

        `incident` is the one that this check updated, if any.
        """
        status, cgroup = container.status, container.cgroup.path
        if not status or not (container.is_reported or container.entitlement.notes):
            self.note_exit(cgroup)
            return False
        if container.awaits:
            return False  # its status is out of date until the source answers
        state = State.OK if status.state == State.REPAIRED else status.state
        summary = state, tuple(status.missing), container.desired.needed
        changed = self._summaries.get(cgroup) != summary
        self._summaries[cgroup] = summary
        findings = [finding for finding in container.own_findings() if finding.code not in _LOGGED_ELSEWHERE]
        if outcome.tried and not status.missing:
            _log_change(container, status, State.REPAIRED, outcome, incident)
        elif changed and (container.is_guarded or state != State.OK):
            _log_change(container, status, state, outcome, incident)
        for finding in findings:
            if _key(finding) not in self._codes.get(cgroup, ()):
                inputs = container.check.inputs
                hint = with_flags(finding.hint, inputs.node.config) if inputs else finding.hint
                _log_finding(finding._replace(hint=hint), container.log_fields)
        self._codes[cgroup] = set(map(_key, findings))
        return changed

    def note_node(self, inventory: Inventory, findings: Iterable[Finding]) -> None:
        driver = len(inventory.gpus), inventory.majors.get(Driver.UVM, "none")
        if inventory.loaded and driver != self._driver:
            log.info("the driver has %d GPUs; uvm major %s", *driver)
        self._driver = driver
        now = {finding for finding in findings if finding.code not in _LOGGED_ELSEWHERE}
        for finding in sorted(now - self._node):
            _log_finding(finding, {})
        self._node = now

    def note_exit(self, cgroup: str) -> None:
        self._summaries.pop(cgroup, None)
        self._codes.pop(cgroup, None)


def _key(finding: Finding) -> str:
    """A finding is logged once for each code, but every release is news."""
    return finding.message if finding.code == Code.RELEASED.code else finding.code


def _log_change(
    container: ContainerState, status: Status, state: State, outcome: Outcome, incident: Incident | None
) -> None:
    devices = status.missing or (status.restored if state == State.REPAIRED else container.desired.needed)
    fields = {
        "devices": drift.names(devices),
        "evidence": container.entitlement.evidence,
        "result": state.value,
        "reason": container.ignored,
    }
    if incident and incident.is_restored:
        fields |= _outage_fields(incident)
    if outcome.tried:
        fields["repair_seconds"] = f"{outcome.seconds:.4f}"
    level, message = _CHANGES[state]
    if state == State.REPAIRED and status.is_partial:
        level, message = logging.WARNING, "restored some of its devices"
        fields["result"] = State.UNKNOWN.value
    log.log(level, message, extra=container.log_fields | fields)


def _outage_fields(incident: Incident) -> dict[str, str]:
    fields = {"outage_seconds": f"{incident.shortest:.4f}"}
    if incident.longest > incident.shortest:  # "inf" if nothing bounds it
        fields["outage_seconds_at_most"] = f"{incident.longest:.4f}"
    return fields


def log_incidents(begun: Sequence[Incident], ended: Sequence[Incident]) -> None:
    """Logs causes and affected processes, which are known only shortly after a repair.

    Each trigger gets one line, however many containers it affected.
    """
    triggers = Counter(each.trigger for each in begun if each.trigger.kind != TriggerKind.UNKNOWN)
    for trigger, count in triggers.items():
        fields = {
            "trigger": trigger.kind.value,
            "at": rfc3339(trigger.at) if trigger.at else "",
            "incidents": count,
        }
        log.info("devices were lost because %s", trigger.detail, extra=fields)
    for incident in ended:
        if incident.ending == Ending.EXITED:
            extra = _subject_fields(incident.subject) | {"outage_seconds": f"{incident.shortest:.4f}"}
            log.warning("the container exited without its devices", extra=extra)
        for finding in restart_findings(affected_processes(incident) if incident.is_restored else ()):
            _log_finding(finding, _subject_fields(incident.subject))


def _subject_fields(subject: ContainerRef) -> dict[str, object]:
    pod = {"pod": f"{subject.namespace}/{subject.pod}"} if subject.pod else {}
    short_id = {"id": subject.id[:12]} if is_generated_id(subject.id) else {}
    return {"container": subject.container or subject.name, **pod, **short_id}


def _log_finding(finding: Finding, fields: dict[str, object]) -> None:
    log.log(
        _LEVELS[finding.severity],
        "%s",
        finding.message,
        extra=fields | {"code": finding.code, "hint": finding.hint},
    )
