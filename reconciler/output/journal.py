"""One log line for each change, and none for a look that found the same as the last."""

import logging
from collections.abc import Iterable

from reconciler.core import drift
from reconciler.core.devices import Driver
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Inventory
from reconciler.core.model import State, Status
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.state import ContainerState

log = logging.getLogger(__name__)

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_SAID_ELSEWHERE = {Code.DRIFT.code, Code.RESTART_APPLICATION.code, Code.SOURCE_DOWN.code}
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

    def note(self, container: ContainerState, outcome: Outcome) -> bool:
        """Returns whether the container's state changed."""
        status, cgroup = container.status, container.site.cgroup
        if not status or not (container.is_reported or container.entitlement.notes):
            self.note_exit(cgroup)
            return False
        if container.awaits:
            return False  # its status is from before the question
        state = State.OK if status.state == State.REPAIRED else status.state
        summary = state, tuple(status.missing), container.goal.needed
        changed = self._summaries.get(cgroup) != summary
        self._summaries[cgroup] = summary
        findings = [finding for finding in container.own_findings() if finding.code not in _SAID_ELSEWHERE]
        if outcome.tried and not status.missing:
            _say_change(container, status, State.REPAIRED, outcome)
        elif changed and (container.is_guarded or state != State.OK):
            _say_change(container, status, state, outcome)
        for finding in findings:
            if finding.code not in self._codes.get(cgroup, ()):
                _say(finding, container.log_fields)
        self._codes[cgroup] = {finding.code for finding in findings}
        return changed

    def note_node(self, inventory: Inventory, findings: Iterable[Finding]) -> None:
        driver = len(inventory.gpus), inventory.majors.get(Driver.UVM, "none")
        if inventory.loaded and driver != self._driver:
            log.info("the driver has %d GPUs; uvm major %s", *driver)
        self._driver = driver
        now = {finding for finding in findings if finding.code not in _SAID_ELSEWHERE}
        for finding in sorted(now - self._node):
            _say(finding, {})
        self._node = now

    def note_exit(self, cgroup: str) -> None:
        self._summaries.pop(cgroup, None)
        self._codes.pop(cgroup, None)


def _say_change(container: ContainerState, status: Status, state: State, outcome: Outcome) -> None:
    devices = status.missing or (status.restored if state == State.REPAIRED else container.goal.needed)
    fields = {
        "devices": drift.names(devices),
        "evidence": container.entitlement.evidence,
        "result": state.value,
        "reason": container.ignored,
    }
    if outcome.tried:
        fields["seconds"] = f"{outcome.seconds:.4f}"
    level, message = _CHANGES[state]
    if state == State.REPAIRED and status.is_partial:
        level, message = logging.WARNING, "restored some of its devices"
        fields["result"] = State.UNKNOWN.value
    log.log(level, message, extra=container.log_fields | fields)


def _say(finding: Finding, fields: dict[str, object]) -> None:
    log.log(
        _LEVELS[finding.severity],
        "%s",
        finding.message,
        extra=fields | {"code": finding.code, "hint": finding.hint},
    )
