"""The running daemon's report, for `reconciler status` and GET /status."""

from collections import Counter
from typing import Literal

from pydantic import BaseModel

from reconciler import __version__
from reconciler.base.clock import rfc3339
from reconciler.core.findings import Code
from reconciler.core.status import State
from reconciler.output import report
from reconciler.output.report import ContainerReport, FindingReport, Labelled, NodeDocument, Text
from reconciler.output.snapshot import Snapshot
from reconciler.reconcile.state import ContainerState


class DaemonReport(BaseModel):
    version: str
    dry_run: bool
    prevent: bool
    started_at: str
    swept_at: str | None
    is_ready: bool
    runs_in: Literal["host", "pod"] = "host"
    observer: bool = False
    no_observer_because: Text | None = None
    restarts: bool = False  # outside a dry run, it restarts the processes of containers that ask for that
    no_restarts_because: Text | None = None


class Totals(BaseModel):
    states: dict[State, int]
    needing_reconciler: int
    not_assessed: int
    processes_needing_restart: int


class ContainerSummary(Labelled, BaseModel):
    """The facts about a container that its metrics already expose."""

    name: Text
    namespace: Text | None
    pod: Text | None
    container: Text | None
    state: State
    missing_devices: int
    excess_devices: int
    at_risk: bool | None
    needs_reconciler: bool | None
    processes_needing_restart: int


class StatusReport(NodeDocument):
    daemon: DaemonReport
    detail: Literal["summary", "full"]
    totals: Totals
    containers: list[ContainerReport] | list[ContainerSummary]
    findings: list[FindingReport]
    sources: dict[str, bool]

    @property
    def exit_status(self) -> int:
        states = {state for state, count in self.totals.states.items() if count}
        return report.exit_status(states if self.daemon.is_ready else {*states, State.UNKNOWN}, self.sources)

    @property
    def summaries(self) -> list[ContainerSummary]:
        return [_summary(each) if isinstance(each, ContainerReport) else each for each in self.containers]


def from_snapshot(snapshot: Snapshot, *, is_full: bool) -> StatusReport:
    config, facts = snapshot.node.config, snapshot.daemon
    assert facts
    reported = [state for state in snapshot.containers if state.is_reported]
    states = Counter(state.status.state for state in reported if state.status)
    needs = Counter(state.needs_reconciler for state in reported if not state.ignored)
    totals = Totals(
        states={state: states[state] for state in State},
        needing_reconciler=needs[True],
        not_assessed=needs[None]
        + sum(bool(state.awaits and not state.status) for state in snapshot.containers),
        processes_needing_restart=sum(len(state.needs_restart) for state in reported),
    )
    daemon = DaemonReport(
        version=__version__,
        dry_run=config.dry_run,
        prevent=config.prevent,
        started_at=rfc3339(facts.started_at),
        swept_at=rfc3339(facts.swept_at) if facts.swept_at else None,
        is_ready=facts.is_ready,
        runs_in="pod" if config.kubernetes.defer_to_host else "host",
        observer=not facts.observer_obstacle,
        no_observer_because=facts.observer_obstacle or None,
        restarts=not facts.restart_obstacle,
        no_restarts_because=facts.restart_obstacle or None,
    )
    whole = report.from_snapshot(
        snapshot if is_full else snapshot._replace(containers=_with_metrics(reported))
    )
    return StatusReport(
        daemon=daemon,
        detail="full" if is_full else "summary",
        totals=totals,
        containers=whole.containers if is_full else [_summary(container) for container in whole.containers],
        findings=whole.findings if is_full else _counted(snapshot),
        sources=whole.sources,
    )


def _with_metrics(reported: list[ContainerState]) -> tuple[ContainerState, ...]:
    return tuple(state for state in reported if state.status and state.status.was_read)


def _summary(container: ContainerReport) -> ContainerSummary:
    return ContainerSummary(
        name=container.container or container.name,
        namespace=container.namespace,
        pod=container.pod,
        container=container.container,
        state=container.state,
        missing_devices=len(container.missing),
        excess_devices=len(container.excess),
        at_risk=container.at_risk,
        needs_reconciler=container.needs_reconciler,
        processes_needing_restart=len(container.needs_restart),
    )


def _counted(snapshot: Snapshot) -> list[FindingReport]:
    """Returns only a count for each code, because messages name cgroups, devices and processes.

    A failure of the history is kept in full. It names no tenant, and it explains why root gets no full
    report.
    """
    counts = snapshot.count_by_code(snapshot.container_findings())
    findings = [each for each in snapshot.node_findings if each.message.startswith("history: ")]
    counts.subtract(finding.code for finding in findings)
    findings += [code(f"{counts[code.code]} on this node") for code in Code if counts[code.code]]
    return [FindingReport(**finding._asdict()) for finding in findings]
