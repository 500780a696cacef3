"""The report that every output is made from. Its JSON form is a public interface."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Literal

from pydantic import BaseModel

from reconciler.base import clock
from reconciler.config import Config
from reconciler.core.devices import Device, Driver
from reconciler.core.findings import Finding, Severity
from reconciler.core.inventory import Inventory
from reconciler.core.model import State, short_id
from reconciler.output.fields import Labelled, Text
from reconciler.output.hints import with_flags
from reconciler.output.incidents import IncidentReport, ProcessReport, incident_report, process_report
from reconciler.reconcile.state import ContainerState, Snapshot

OK, DRIFT, CANNOT_TELL = 0, 1, 2

# While one of these is down, a container may be missing from the report altogether.
_ESSENTIAL = ("driver", "checkpoint", "docker")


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


class FindingReport(BaseModel):
    code: str
    message: Text
    hint: Text
    severity: Severity
    container: Text | None


class Report(BaseModel):
    version: Literal[1] = 1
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


def from_snapshot(
    snapshot: Snapshot,
    more: Iterable[Finding] = (),
    *,
    lists_all: bool = False,
    fit: Callable[[Finding], Finding] = lambda finding: finding,
) -> Report:
    """Without `lists_all`, only GPU containers are listed. `fit` may rewrite each finding's hint."""
    isolated = snapshot.node.inventory.devices(gpu.node for gpu in snapshot.node.isolated)
    containers = [
        _container(s, snapshot.node.inventory, isolated)
        for s in snapshot.containers
        if s.status and (lists_all or s.is_reported)
    ]
    own = (each for state in snapshot.containers for each in state.findings())
    findings = [fit(finding) for finding in (*more, *snapshot.findings, *snapshot.shared_gpus(), *own)]
    findings.sort(key=lambda finding: ("error", "warning", "info").index(finding.severity))
    return Report(
        containers=sorted(containers, key=lambda container: (container.label, container.id)),
        findings=[_finding(finding, snapshot.node.config, is_named=lists_all) for finding in findings],
        sources=dict(snapshot.sources),
        incidents=_incidents(snapshot) if lists_all else None,
    )


def _finding(finding: Finding, config: Config, *, is_named: bool) -> FindingReport:
    name = finding.container and short_id(finding.container)
    hint = with_flags(finding.hint, config, name if is_named else None)
    return FindingReport(**finding._replace(hint=hint)._asdict())


def _incidents(snapshot: Snapshot) -> list[IncidentReport]:
    now = clock.since_boot()
    return [
        incident_report(incident, state.aftermath.affected, now)
        for state in snapshot.containers
        for incident in state.aftermath.incidents
    ]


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
        needs_restart=[process_report(each, booted_at) for each in state.aftermath.needs_restart],
        may_need_restart=[process_report(each, booted_at) for each in state.aftermath.may_need_restart],
    )


def _identity(device: Device, inventory: Inventory) -> dict[str, str | None]:
    gpu = inventory.by_minor(device.minor) if device.driver == Driver.GPU else None
    if not gpu:
        return {}
    return {"uuid": inventory.uuid_of(gpu).replace("gpu-", "GPU-", 1) or None, "pci_address": gpu.address}


def _numbers(devices: Iterable[Device]) -> list[str]:
    return [device.number for device in devices]
