"""One log line for each change, and none for a look that found the same as the last."""

import logging

from reconciler.core import drift
from reconciler.core.devices import Driver
from reconciler.core.findings import Code, Finding
from reconciler.core.model import State, Status
from reconciler.output import logs
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.tracked import Tracked
from reconciler.sources.host import Host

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


class Journal:
    def __init__(self) -> None:
        self._states: dict[Tracked, object] = {}
        self._codes: dict[Tracked, set[str]] = {}
        self._node: set[Finding] = set()
        self._driver: object = None

    def record(self, tracked: Tracked, outcome: Outcome) -> bool:
        """Returns whether the container's state changed."""
        status = tracked.status
        if not status or not (tracked.is_reported or tracked.entitlement.notes):
            self.forget(tracked)
            return False
        if tracked.awaits:
            return False  # its status is from before the question
        state = State.OK if status.state == State.REPAIRED else status.state
        summary = state, tuple(status.missing), tracked.goal.needed
        changed = self._states.get(tracked) != summary
        self._states[tracked] = summary
        findings = [finding for finding in tracked.own_findings() if finding.code not in _SAID_ELSEWHERE]
        if outcome.tried and not status.missing:
            self._change(tracked, status, State.REPAIRED, outcome)
        elif changed and (tracked.is_guarded or state != State.OK):
            self._change(tracked, status, state, outcome)
        for finding in findings:
            if finding.code not in self._codes.get(tracked, ()):
                _say(finding, logs.about(tracked))
        self._codes[tracked] = {finding.code for finding in findings}
        return changed

    def _change(self, tracked: Tracked, status: Status, state: State, outcome: Outcome) -> None:
        devices = status.missing or (status.restored if state == State.REPAIRED else tracked.goal.needed)
        fields = {
            "devices": drift.names(devices),
            "evidence": tracked.entitlement.evidence,
            "result": state.value,
        }
        fields["reason"] = tracked.ignored
        if outcome.tried:
            fields["seconds"] = f"{outcome.seconds:.4f}"
        level, message = _CHANGES[state]
        if state == State.REPAIRED and status.is_partial:
            level, message = logging.WARNING, "restored some of its devices"
            fields["result"] = State.UNKNOWN.value
        log.log(level, message, extra=logs.about(tracked) | fields)

    def record_node(self, host: Host) -> None:
        driver = len(host.inventory.gpus), host.inventory.majors.get(Driver.UVM, "none")
        if host.inventory.loaded and driver != self._driver:
            log.info("the driver has %d GPUs; uvm major %s", *driver)
        self._driver = driver
        now = {finding for finding in host.findings() if finding.code not in _SAID_ELSEWHERE}
        for finding in sorted(now - self._node):
            _say(finding, {})
        self._node = now

    def forget(self, tracked: Tracked) -> None:
        self._states.pop(tracked, None)
        self._codes.pop(tracked, None)


def _say(finding: Finding, fields: dict[str, object]) -> None:
    log.log(
        _LEVELS[finding.severity],
        "%s",
        finding.message,
        extra=fields | {"code": finding.code, "hint": finding.hint},
    )
