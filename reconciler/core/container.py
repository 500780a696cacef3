"""What we know about a container, as frozen values."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from reconciler.base import clock
from reconciler.core.devices import ANY, Device, Number, Request, Rule
from reconciler.core.findings import Finding
from reconciler.core.nodes import DeviceNode

OPT_OUT = "gpu-cgroup-reconciler/ignore"
RESTART = "gpu-cgroup-reconciler/restart"
RESTART_VARIABLE = "GPU_CGROUP_RECONCILER_RESTART"
ROOTLESS = "rootless"  # the `runtime` of a container that a user runs without root

_NEED_UVM = {"all", "compute", "video"}  # of NVIDIA_DRIVER_CAPABILITIES
_GENERATED_ID = re.compile(r"[0-9a-f]{64}")
TICKS = os.sysconf("SC_CLK_TCK")
_RUNTIME_NAMES = re.compile(r"runc:\[.*|(runc|crun|youki)([-_.].*)?|exe|[0-9]+|memfd:.*|.*-runc")
_RUNTIME_SECONDS = 5


def is_generated_id(container_id: str) -> bool:
    """Engines generate ids of 64 hex digits and never reuse them. `ctr` accepts any name as an id."""
    return bool(_GENERATED_ID.fullmatch(container_id))


def as_flag(value: str) -> bool | None:
    """Reads a label or a variable; None if it is empty. Quotes survive in an env file or a Compose list."""
    word = value.strip().strip("\"'").lower()
    return word in ("true", "1", "yes", "on") if word else None


def short_id(container_id: str) -> str:
    """Twelve digits, as engines show them. A name or a cgroup's path stays whole."""
    return container_id[:12] if is_generated_id(container_id) else container_id


class Manager(StrEnum):
    """What runs a workload that has no OCI bundle. The value is the report's `runtime`."""

    SLURM = "slurm"
    LXC = "lxc"
    NSPAWN = "systemd-nspawn"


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
    restart_variable: bool | None = None
    # The tenant controls these too. They are used only for diagnosis.
    driver_capabilities: tuple[str, ...] = ()  # such as "compute"; empty for the toolkit's default
    library_path: str = ""
    cuda_devices: str | None = None  # CUDA_VISIBLE_DEVICES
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
    nodes: frozenset[DeviceNode] = (
        frozenset()
    )  # from the host's /dev, in the place and with the flags of a hook
    foreign_mounts: frozenset[DeviceNode] = frozenset()  # at a node's path, but not from the host's /dev
    all_caps: bool = False  # the whole of /dev/nvidia-caps
    majors: tuple[tuple[DeviceNode, int], ...] = ()  # the major of each mounted node
    other_nodes: frozenset[DeviceNode] = frozenset()  # from the host's /dev, but not as a hook mounts them
    forgeable: bool = False  # the container has a user namespace, in which its tenant can mount
    has_new_root: bool = False  # its first process has a root with no /dev, which hides the mounts there
    opened: frozenset[DeviceNode] = (
        frozenset()
    )  # a process has the hook's mount open; read only if proof may lack
    late_nodes: frozenset[Number] = frozenset()  # the devices that came later and that it has a node for
    removed_nodes: frozenset[Number] = frozenset()  # and those that it has none for

    @property
    def has_mounts(self) -> bool:
        return bool(self.nodes or self.foreign_mounts or self.all_caps or self.other_nodes)


class Mounts(NamedTuple):
    """The device nodes that are mounted in a container now."""

    dev_id: int  # the mount id of its /dev, which a new root or a new mount namespace changes
    nodes: Mapping[int, DeviceNode]  # by mount id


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


class Process(NamedTuple):
    pid: int
    started: int  # in ticks since boot; together with the pid, it guards against PID reuse
    name: str
    has_executed: bool
    is_zombie: bool = False  # every thread has ended
    parent: int = 0

    @property
    def started_at(self) -> float:
        """The earliest moment at which it can have started, in seconds since boot."""
        return self.started / TICKS

    @property
    def started_by(self) -> float:
        """The latest moment at which it can have started, in seconds since boot."""
        return (self.started + 1) / TICKS

    @property
    def is_runtime(self) -> bool:
        """Whether it may still be the runtime's own process. A workload's name delays us only briefly."""
        if not _RUNTIME_NAMES.fullmatch(self.name):
            return False
        return not self.has_executed or clock.since_boot() - self.started_at < _RUNTIME_SECONDS


class Container(NamedTuple):
    """A running container, as its bundle, its mounts, its first process and Docker describe it."""

    id: str
    cgroup: str
    runtime: str
    name: str
    spec: Spec = Spec()
    injection: Injection = Injection()
    requests: tuple[DeviceRequest, ...] = ()
    pod: Pod | None = None
    opted_out: bool = False
    restart_label: bool | None = None
    sandbox: bool = False
    notes: tuple[Finding, ...] = ()
    # Each reading of the paths in DeviceAllow= when its systemd scope started. Empty if it has no scope.
    unit_lists: tuple[frozenset[str], ...] = ()
    init: Process | None = None
    subgroup: str = ""  # crun runs the processes in a child cgroup
    runtime_binary: str = ""
    problem: Finding | None = None  # why it could not be described
    created: int = 0  # when the runtime had set up the device filter, in nanoseconds since boot
    manager: Manager | None = None  # what runs it, if no OCI runtime does
    lxc_name: str = ""  # set if LXC's monitor process manages its device rules
    oci_runtime: str = ""  # "runc" or "crun", if we can tell
    booted_at: float | None = None  # the Unix time of the boot, by the clock as it was set at its start
    doubt: Finding | None = None  # about its processes in v2 child cgroups

    @property
    def is_cruns(self) -> bool:
        """Only crun runs the processes in a child cgroup, but a container may also move them to one."""
        return self.oci_runtime == "crun" if self.oci_runtime else bool(self.subgroup)

    @property
    def has_bundle(self) -> bool:
        return bool(self.init) and not (self.problem or self.manager) and self.runtime != ROOTLESS

    @property
    def asks_for_restart(self) -> bool:
        """Whether it has opted in to having its refused processes ended after a repair.

        Either setting may come from the image, so the other can decline.
        """
        return {self.restart_label, self.spec.restart_variable} - {None} == {True}

    @property
    def may_have_devices(self) -> bool:
        return bool(self.injection.has_mounts or self.spec.hook or self.spec.nodes)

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
