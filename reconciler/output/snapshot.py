"""The node at one moment. Every report and every gauge is made from this one value."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import NamedTuple

from reconciler.core import nodes, platforms
from reconciler.core.devices import FIXED_MAJORS, Driver
from reconciler.core.findings import Code, Finding
from reconciler.core.nodes import DeviceNode
from reconciler.core.status import CdiReadiness
from reconciler.entitlement import diagnosis
from reconciler.incidents.incident import Incident
from reconciler.reconcile.state import ContainerState
from reconciler.sources.host import Host, NodeFacts

_WITHOUT_NVML = (
    "MIG UUIDs and GPU indices cannot be looked up. A pod still gets back the GPUs that it was given. If it "
    "was given more than the kubelet allocated, its state is unknown and it is not repaired."
)
_HINTS = {
    "history": "Repairs are not affected. Check the disk and the permissions of paths.history.",
    "kubernetes": "Repairs are not affected, and Events wait for up to an hour. See docs/kubernetes.md.",
    "nvml": f"Check `nvidia-smi` on the host. Meanwhile {_WITHOUT_NVML}",
}


class DaemonFacts(NamedTuple):
    """The times are Unix times."""

    started_at: float
    swept_at: float  # 0 before the first sweep has ended
    is_ready: bool
    observer_obstacle: str = ""  # why no observer is attached
    restart_obstacle: str = ""  # why no process is restarted


class Snapshot(NamedTuple):
    node: NodeFacts
    sources: Mapping[str, bool]  # those in use, and whether each is up
    node_findings: tuple[Finding, ...]
    containers: tuple[ContainerState, ...]
    everyone: tuple[ContainerState, ...]  # those that were not asked about too
    exclusive_ids: Set[str]  # the GPUs that the kubelet has allocated whole
    incidents: tuple[Incident, ...] | None = None  # the latest, if an operator has named the containers
    diagnosis: tuple[Finding, ...] | None = None  # a command's own list, in place of the usual findings
    daemon: DaemonFacts | None = None
    cdi: CdiReadiness = CdiReadiness()

    @classmethod
    def of(cls, host: Host, states: tuple[ContainerState, ...]) -> "Snapshot":
        sources = {source: health.is_up for source, health in host.health.items() if health.is_used}
        allocations = host.files.checkpoint.value
        exclusive_ids = allocations.exclusive_ids if allocations else frozenset[str]()
        findings = tuple(platforms.fit(finding, host.platform) for finding in _node_findings(host))
        return cls(host.facts, sources, findings, states, states, exclusive_ids)

    def findings(self) -> tuple[Finding, ...]:
        """Each message about a container starts with its name."""
        if self.diagnosis is not None:
            return self.diagnosis
        own = (finding for state in self.containers for finding in state.findings())
        return (*self.node_findings, *self.shared_gpus(), *own)

    def with_findings(self, more: Iterable[Finding]) -> "Snapshot":
        return self._replace(diagnosis=(*more, *self.findings()))

    def shared_gpus(self) -> list[Finding]:
        holders = (_as_holder(state) for state in self.everyone if self.exclusive_ids and state.is_guarded)
        found = list(diagnosis.shared_gpus(filter(None, holders), self.exclusive_ids))
        listed = {state.cgroup.key for state in self.containers} if found else ()
        return [finding for finding in found if finding.container in listed]

    def container_findings(self) -> list[tuple[ContainerState, Finding]]:
        shared = {finding.container: finding for finding in self.shared_gpus()}
        found = [(state, finding) for state in self.containers for finding in state.own_findings()]
        return found + [(s, shared[s.cgroup.key]) for s in self.containers if s.cgroup.key in shared]

    def count_by_code(self, of_containers: Iterable[tuple[ContainerState, Finding]]) -> Counter[str]:
        """Counts the node's findings, with those from `container_findings`."""
        return Counter(
            each.code for each in (*self.node_findings, *(finding for _, finding in of_containers))
        )


def _node_findings(host: Host) -> Iterator[Finding]:
    for health in host.health.values():
        if health.is_down:
            yield Code.SOURCE_DOWN(f"{health.source}: {health.reason}", _HINTS.get(health.source, ""))
    if host.standing_by_for:
        yield Code.STANDBY(f"{host.standing_by_for} repairs this node, so this daemon is on standby")
    if host.is_nvml_forbidden:
        yield Code.NO_NVML(f"the reconciler's pod may not open GPUs, so it cannot use NVML. {_WITHOUT_NVML}")
    if not host.inventory.loaded and not host.driver.health.is_down:
        yield Code.NO_DRIVER("no NVIDIA driver is loaded")
    if not host.health["checkpoint"].is_used:
        yield Code.NO_KUBELET("there is no kubelet checkpoint")
    if not host.docker.is_installed:
        yield Code.NO_DOCKER("there is no Docker socket")
    if host.config.grant == "major":
        yield Code.WIDE_GRANT('grant = "major" opens every GPU to each repaired container')
    for gpu in host.facts.isolated:
        yield Code.GPU_ISOLATED(f"/dev/nvidia{gpu.minor} at {gpu.address} is isolated: new pods avoid it")
    yield from host.driver.stale_nodes


def _as_holder(state: ContainerState) -> diagnosis.Holder | None:
    evidence, major = state.check.evidence, FIXED_MAJORS[Driver.GPU]
    if not (evidence.container.pod and evidence.recorded):
        return None
    has_gpu = any(
        nodes.is_gpu(DeviceNode(device.driver, device.minor)) for device in state.entitlement.devices
    )
    closed = evidence.access.released.keys() - (evidence.access.allowed or set())
    given_up = {gpu.uuid for gpu in evidence.recorded.gpus if (major, gpu.minor) in closed}
    return (
        diagnosis.Holder(evidence.container, evidence.recorded.allocations or (), given_up)
        if has_gpu
        else None
    )
