"""The JSON reports on containers and incidents, which are a public interface. The tables show the same."""

import re
import shlex
from collections.abc import Iterable, Mapping, Set
from math import isfinite
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from reconciler.base import clock
from reconciler.base.clock import rfc3339
from reconciler.base.node import node_name
from reconciler.base.text import encodable
from reconciler.config import Config
from reconciler.core.container import short_id
from reconciler.core.devices import Device, Driver
from reconciler.core.findings import Finding, Severity
from reconciler.core.inventory import Inventory
from reconciler.core.processes import AffectedProcess
from reconciler.core.status import State
from reconciler.incidents.incident import Ending, Incident, TriggerKind, affected_processes
from reconciler.output.snapshot import Snapshot
from reconciler.reconcile.state import ContainerState

Text = Annotated[str, AfterValidator(encodable)]

_COMMAND = re.compile(
    r"`reconciler (once|release|explain|doctor|selftest|history|status|check-config)\b([^`]*)`"
)

OK, DRIFT, CANNOT_TELL = 0, 1, 2

# While one of these is down, a container may be missing from the report altogether.
_ESSENTIAL = ("driver", "checkpoint", "docker")


class Labelled:
    """A mixin for reports about a container. `label` is the name that tables show."""

    if TYPE_CHECKING:
        name: str
        namespace: str | None
        pod: str | None
        container: str | None

    @property
    def label(self) -> str:
        return f"{self.namespace}/{self.pod}/{self.container}" if self.container else self.name


def with_flags(hint: str, config: Config, name: str | None = None) -> str:
    """Adds --config, and adds --no-dry-run to a repair if the config sets `dry_run`.

    With a `name`, a suggested `reconciler once` is limited to that container.
    """
    path, overridden = config.origin.path, []

    def fit(match: re.Match[str]) -> str:
        words = [f"reconciler {match[1]}{match[2]}"]
        if name and match[1] == "once" and not match[2]:
            words.append(shlex.quote(name))
        if match[1] == "once" and config.origin.sets_dry_run and "dry-run" not in match[2]:
            overridden.append(match)
            words.append("--no-dry-run")
        if path and "--config" not in match[2]:
            words.append(f"--config {shlex.quote(path)}")
        return f"`{' '.join(words)}`"

    hint = _COMMAND.sub(fit, hint)
    return (
        f"{hint} The config sets dry_run = true, so nothing is repaired without --no-dry-run."
        if overridden
        else hint
    )


class NodeDocument(BaseModel):
    """What every JSON document begins with."""

    version: Literal[1] = 1
    host: str = Field(default_factory=node_name)  # `status` also fills it in for a daemon of 0.2.0


class SignalReport(BaseModel):
    signal: str
    at: str


class ProcessReport(BaseModel):
    pid: int | None
    container_pid: int | None = None
    command: Text
    started_at: str
    is_running: bool
    refused_at: str | None = None
    signals: list[SignalReport] = []


class RefusalReport(BaseModel):
    at: str
    number: str
    path: Text | None
    is_expected: bool  # it is one of the container's own devices
    pid: int | None
    container_pid: int | None
    command: Text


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
    named_by: Literal["observer", "inference"]
    processes: list[ProcessReport]
    possible_processes: list[ProcessReport]
    unlisted_processes: int
    repeats: int


def process_report(process: AffectedProcess, booted_at: float) -> ProcessReport:
    return ProcessReport(
        pid=process.pid or None,
        container_pid=process.container_pid or None,
        command=process.command,
        started_at=rfc3339(booted_at + process.started_at),
        is_running=process.is_running,
        refused_at=rfc3339(booted_at + process.refused_at) if process.refused_at else None,
        signals=[SignalReport(signal=each.name, at=rfc3339(booted_at + each.at)) for each in process.signals],
    )


def incident_report(incident: Incident, now: float) -> IncidentReport:
    """`now` is seconds since boot."""
    subject, trigger, booted_at = incident.subject, incident.trigger, incident.booted_at
    ended_at = None if incident.is_open else rfc3339(booted_at + incident.ended_at)
    processes = [(each.is_certain, process_report(each, booted_at)) for each in affected_processes(incident)]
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
        named_by="observer" if incident.is_observed else "inference",
        processes=[process for is_certain, process in processes if is_certain],
        possible_processes=[process for is_certain, process in processes if not is_certain],
        unlisted_processes=incident.unlisted,
        repeats=incident.repeats,
    )


class DeviceReport(BaseModel):
    path: Text
    number: str
    allowed: bool | None
    denied_by: Text | None
    evidence: str
    isolated: bool
    uuid: Text | None = None  # these two are set only for a GPU
    pci_address: Text | None = None


class ContainerReport(Labelled, BaseModel):
    id: Text
    name: Text
    cgroup: Text
    state: State
    expected: list[str]
    missing: list[str]
    excess: list[str]
    restored: list[str]
    in_doubt: list[str] = []
    released: list[str] = []
    evidence: Text
    at_risk: bool | None
    risk: Text
    ignored_because: Text | None
    runtime: str
    namespace: Text | None
    pod: Text | None
    container: Text | None
    devices: list[DeviceReport]
    needs_reconciler: bool | None = None
    needs_restart: list[ProcessReport] = []
    may_need_restart: list[ProcessReport] = []
    asks_for_restart: bool = False
    refusals: list[RefusalReport] | None = None  # only `explain` asks the daemon for them


class FindingReport(BaseModel):
    code: str
    message: Text
    hint: Text
    severity: Severity
    container: Text | None


class Report(NodeDocument):
    containers: list[ContainerReport]
    findings: list[FindingReport]
    sources: dict[str, bool]
    node: dict[str, Text] = {}  # what `doctor` found out
    incidents: list[IncidentReport] | None = None  # the last ones of the containers that were named

    @property
    def exit_status(self) -> int:
        return exit_status({container.state for container in self.containers}, self.sources)


def exit_status(states: Set[State], sources: Mapping[str, bool]) -> int:
    if states & {State.DRIFTED, State.FAILED}:
        return DRIFT
    is_blind = any(sources.get(source) is False for source in _ESSENTIAL)
    return CANNOT_TELL if State.UNKNOWN in states or is_blind else OK


def from_snapshot(snapshot: Snapshot) -> Report:
    """Only GPU containers are listed, unless an operator has named the containers."""
    node, is_named = snapshot.node, snapshot.incidents is not None
    isolated = node.inventory.devices(gpu.node for gpu in node.isolated)
    listed = (state for state in snapshot.containers if state.status and (is_named or state.is_reported))
    containers = [_container(state, node.inventory, isolated) for state in listed]
    findings = sorted(snapshot.findings(), key=lambda each: ("error", "warning", "info").index(each.severity))
    return Report(
        containers=sorted(containers, key=lambda container: (container.label, container.id)),
        findings=[_finding(finding, node.config, is_named=is_named) for finding in findings],
        sources=dict(snapshot.sources),
        incidents=_incidents(snapshot) if is_named else None,
    )


def _finding(finding: Finding, config: Config, *, is_named: bool) -> FindingReport:
    name = finding.container and short_id(finding.container)
    hint = with_flags(finding.hint, config, name if is_named else None)
    return FindingReport(**finding._replace(hint=hint)._asdict())


def _incidents(snapshot: Snapshot) -> list[IncidentReport]:
    now = clock.since_boot()
    return [incident_report(incident, now) for incident in snapshot.incidents or ()]


def _container(state: ContainerState, inventory: Inventory, isolated: list[Device]) -> ContainerReport:
    container, status, entitlement = state.container, state.status, state.entitlement
    assert container
    assert status
    pod, booted_at = container.pod, clock.booted_at()
    was_read = status.was_read
    expected = {**entitlement.devices, **dict.fromkeys(entitlement.absent, "not confirmed by the driver")}
    at_risk, risk = state.unit.risk.at_risk, state.unit.risk.reason
    if not state.is_guarded:
        at_risk, risk = (
            (False, "the container has no GPU to lose")
            if status.state == State.OK
            else (None, "not assessed")
        )
    return ContainerReport(
        id=container.id,
        name=container.name,
        cgroup=container.cgroup,
        state=status.state,
        expected=_numbers(sorted(expected)),
        missing=_numbers(status.missing),
        excess=_numbers(state.excess),
        restored=_numbers(status.restored),
        in_doubt=_numbers((*entitlement.absent, *entitlement.unproven)),
        released=_numbers(entitlement.released),
        evidence=entitlement.evidence,
        at_risk=at_risk,
        risk=risk,
        ignored_because=state.ignored if status.state == State.IGNORED else None,
        runtime=container.runtime,
        namespace=pod.namespace if pod else None,
        pod=pod.name if pod else None,
        container=pod.container if pod else None,
        devices=[
            DeviceReport(
                path=device.path,
                number=device.number,
                allowed=device not in status.missing if was_read and device in entitlement.devices else None,
                denied_by=status.missing.get(device),
                evidence=why,
                isolated=device in isolated,
                **_identity(device, inventory) if device in entitlement.devices else {},
            )
            for device, why in sorted(expected.items())
        ],
        needs_reconciler=state.needs_reconciler,
        needs_restart=[process_report(each, booted_at) for each in state.needs_restart],
        asks_for_restart=container.asks_for_restart,
        may_need_restart=[process_report(each, booted_at) for each in state.may_need_restart],
    )


def _identity(device: Device, inventory: Inventory) -> dict[str, str | None]:
    gpu = inventory.by_minor(device.minor) if device.driver == Driver.GPU else None
    if not gpu:
        return {}
    return {"uuid": inventory.uuid_of(gpu).replace("gpu-", "GPU-", 1) or None, "pci_address": gpu.address}


def _numbers(devices: Iterable[Device]) -> list[str]:
    return [device.number for device in devices]
