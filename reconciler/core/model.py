"""What we know about a container, as frozen values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from reconciler.core.devices import ANY, Device, Driver, Number, Request, Rule
from reconciler.core.findings import Finding

OPT_OUT = "gpu-cgroup-reconciler/ignore"
ROOTLESS = "rootless"  # the `runtime` of a container that a user runs without root

_NEED_UVM = {"all", "compute", "video"}  # of NVIDIA_DRIVER_CAPABILITIES
_GENERATED_ID = re.compile(r"[0-9a-f]{64}")


def is_generated_id(container_id: str) -> bool:
    """Engines generate ids of 64 hex digits and never reuse them. `ctr` accepts any name as an id."""
    return bool(_GENERATED_ID.fullmatch(container_id))


def short_id(container_id: str) -> str:
    """Twelve digits, as engines show them. A name or a cgroup's path stays whole."""
    return container_id[:12] if is_generated_id(container_id) else container_id


class State(StrEnum):
    OK = "ok"
    DRIFTED = "drifted"
    REPAIRED = "repaired"
    FAILED = "failed"
    UNKNOWN = "unknown"
    IGNORED = "ignored"


class Manager(StrEnum):
    """What runs a workload that has no OCI bundle. The value is the report's `runtime`."""

    SLURM = "slurm"
    LXC = "lxc"
    NSPAWN = "systemd-nspawn"


class Node(NamedTuple):
    """A device identified by driver and minor, which stay the same when a dynamic major changes."""

    driver: Driver
    minor: int


class SpecNode(NamedTuple):
    path: str
    major: int
    minor: int


class SpecMount(NamedTuple):
    source: str
    destination: str


@dataclass(frozen=True, slots=True)
class Spec:
    """The parts of an OCI spec that concern GPUs. A tenant controls `env` and `listed_by_mount`."""

    cgroups_path: str = ""
    annotations: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    hook: str = ""  # the path of NVIDIA's hook
    nodes: tuple[SpecNode, ...] = ()
    rules: tuple[tuple[bool, Rule], ...] = ()  # (allow, rule), in order
    listed_by_mount: tuple[str, ...] = ()
    sys_admin: bool = False
    other_hook: bool = False  # it has a hook that is not NVIDIA's
    hook_options: tuple[str, ...] = ()  # the arguments of NVIDIA's hook that say where its settings are
    node_mounts: tuple[SpecMount, ...] = ()  # the mounts that could bring in a device node
    # The tenant controls these too. They are used only for diagnosis.
    driver_capabilities: tuple[str, ...] = ()  # such as "compute"; empty for the toolkit's default
    library_path: str = ""
    nodes_that_lost_rules: tuple[SpecNode, ...] = ()  # `podman update` removed their rules from the spec

    @property
    def has_hook(self) -> bool:
        return bool(self.hook) or self.other_hook

    @property
    def wants_cuda(self) -> bool:
        """Whether the container may need nvidia-uvm."""
        return not self.driver_capabilities or not _NEED_UVM.isdisjoint(self.driver_capabilities)

    def lost_rule_for(self, device: Device) -> bool:
        return any((n.major, n.minor) == (device.major, device.minor) for n in self.nodes_that_lost_rules)

    def allows(self, request: Request, *, by_number: bool = False) -> bool:
        """The last matching rule decides. `by_number` ignores rules that allow every major."""
        for allow, rule in reversed(self.rules):
            if not rule.names(request):
                continue
            if not allow and rule.access & request.access:
                return False
            if allow and rule.covers(request) and not (by_number and rule.major == ANY):
                return True
        return False


class Toolkit(NamedTuple):
    """The current settings of NVIDIA's hook. They show what it did only if they predate the container."""

    no_cgroups: bool = False
    accepts_unprivileged_env: bool = True
    accepts_mounts: bool = False
    changed: bool = False  # since the container started
    error: str = ""  # why they could not be read

    @property
    def is_the_hooks(self) -> bool:
        """Whether these are known to be the settings that the hook read."""
        return not (self.changed or self.error)


class Injection(NamedTuple):
    """The device nodes in a container's mount table that its spec does not explain."""

    toolkit: Toolkit = Toolkit()
    nodes: frozenset[Node] = frozenset()  # from the host's /dev, in the place and with the flags of a hook
    foreign_mounts: frozenset[Node] = frozenset()  # at a node's path, but not from the host's /dev
    all_caps: bool = False  # the whole of /dev/nvidia-caps
    majors: tuple[tuple[Node, int], ...] = ()  # the major of each mounted node
    other_nodes: frozenset[Node] = frozenset()  # from the host's /dev, but not as a hook mounts them
    forgeable: bool = False  # the container has a user namespace, in which its tenant can mount
    has_new_root: bool = False  # its first process has a root with no /dev, which hides the mounts there
    opened: frozenset[Node] = frozenset()  # a process has the hook's mount open; read only if proof may lack
    late_nodes: frozenset[Number] = frozenset()  # the devices that came later and that it has a node for
    removed_nodes: frozenset[Number] = frozenset()  # and those that it has none for

    @property
    def has_mounts(self) -> bool:
        return bool(self.nodes or self.foreign_mounts or self.all_caps or self.other_nodes)


class Mounts(NamedTuple):
    """The device nodes that are mounted in a container now."""

    dev_id: int  # the mount id of its /dev, which a new root or a new mount namespace changes
    nodes: Mapping[int, Node]  # by mount id


class DeviceRequest(NamedTuple):
    """Docker's `--gpus`. With no ids, it is the first `count` GPUs, or all for -1."""

    ids: tuple[str, ...]
    gpu_count: int = 0


class DockerFacts(NamedTuple):
    """What Docker knows about a container, and its bundle lacks."""

    name: str
    labels: Mapping[str, str]
    requests: tuple[DeviceRequest, ...]


class Pod(NamedTuple):
    """A container's Kubernetes identity. The UID has been checked against its cgroup path."""

    uid: str
    namespace: str
    name: str
    container: str


@dataclass(frozen=True, slots=True)
class Container:
    id: str
    cgroup: str
    runtime: str
    name: str
    spec: Spec = Spec()
    injection: Injection = field(default_factory=Injection)
    requests: tuple[DeviceRequest, ...] = ()
    pod: Pod | None = None
    opted_out: bool = False
    sandbox: bool = False
    notes: tuple[Finding, ...] = ()
    # Each reading of the paths in DeviceAllow= when its systemd scope started. Empty if it has no scope.
    unit_lists: tuple[frozenset[str], ...] = ()

    @property
    def label(self) -> str:
        return f"{self.pod.namespace}/{self.pod.name}/{self.pod.container}" if self.pod else self.name


class Allocation(NamedTuple):
    """What a device plugin gave one container for one resource."""

    resource: str
    device_ids: tuple[str, ...]
    listed: tuple[str, ...] | None = None  # the ids in AllocResp; None when it names none
    paths: tuple[str, ...] = ()  # the host paths in AllocResp that are open for rw
    broken: str = ""  # why AllocResp could not be read


@dataclass(frozen=True, slots=True)
class Entitlement:
    """The devices that a container is expected to have, each with its evidence."""

    source: str = ""
    detail: str = ""
    devices: Mapping[Device, str] = field(default_factory=dict)
    doubt: Finding | None = None  # we cannot tell, so nothing is granted
    withheld: bool = False  # it asked for a GPU, but was never given access
    notes: tuple[Finding, ...] = ()
    wants_nvml: bool = False
    # Doubts about some of its devices, which leave the others to be repaired.
    partial_doubts: tuple[Finding, ...] = ()
    absent: tuple[Device, ...] = ()  # GPUs that it was given, and that the driver does not confirm now
    unproven: tuple[Device, ...] = ()  # devices that it may have been given
    is_complete: bool = False  # it cannot be entitled to any device that is not listed here
    has_only_unallocated_gpus: bool = False  # none of its GPUs is in the kubelet's allocation
    released: tuple[Device, ...] = ()  # it was given these too, but we no longer keep them
    is_standing_order: bool = False  # the config names its GPUs, which outranks a decision
    unallocated: tuple[Device, ...] = ()  # it was given these too, but the kubelet did not allocate them
    moved: tuple[Device, ...] = ()  # those of its devices that had another major when it was given them
    stale: tuple[Device, ...] = ()  # those of them that it needs, and still has only the old node for

    @property
    def evidence(self) -> str:
        return f"{self.source}: {self.detail}" if self.source else "none"


@dataclass(frozen=True, slots=True)
class Status:
    """The result of comparing a container's filter with its entitlement."""

    state: State = State.UNKNOWN
    missing: Mapping[Device, str] = field(default_factory=dict)  # each device, and what denies it
    restored: tuple[Device, ...] = ()
    excess: tuple[Device, ...] = ()
    findings: tuple[Finding, ...] = ()
    is_partial: bool = False  # the filter was read, but only some of the devices could be checked
    is_denied: bool = False  # the filter denies some of the missing devices, so a repair may help

    @property
    def was_read(self) -> bool:
        return self.is_partial or self.state not in (State.UNKNOWN, State.IGNORED)


class Risk(NamedTuple):
    """Whether the next reload or update would remove the GPUs. `at_risk` is None if we cannot tell."""

    at_risk: bool | None = None
    reason: str = "not assessed yet"
    obstacle: str = ""  # why prevention is not applied


LOST_BEFORE = Risk(True, "the cgroup's owner has taken the devices away before")
