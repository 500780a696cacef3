"""The two ends of the decision: the evidence that it may depend on, and the entitlement that it gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from reconciler.core.container import Allocation, Container
from reconciler.core.devices import Device, Grant
from reconciler.core.filters import DesiredFilter, RuleSet
from reconciler.core.findings import Finding
from reconciler.core.inventory import Inventory
from reconciler.core.nodes import DeviceNode
from reconciler.core.record import NO_ACCESS, Access, Observation


class Configured(NamedTuple):
    """A [[cgroups]] entry that matches."""

    match: str
    listed: tuple[str, ...] | None


class Declared(NamedTuple):
    """What the rules on a workload's own cgroup allow, ignoring its parent cgroups."""

    nodes: frozenset[DeviceNode] = frozenset()  # only GPUs and control nodes are listed
    any_gpu: bool = False  # a wildcard allows the GPUs' whole major
    any_device: bool = False


class Evidence(NamedTuple):
    container: Container
    inventory: Inventory
    allocations: tuple[Allocation, ...] | None = ()  # None while the checkpoint cannot be read
    configured: Configured | None = None
    rules: tuple[RuleSet, ...] | None = ()  # None until the filter has been read
    recorded: Observation | None = None
    trust_mounts: bool = False  # --trust-mounts: unproven devices count as given
    access: Access = NO_ACCESS
    # Those of an earlier container with its name in its pod. None until they have been read.
    pod_allocations: tuple[Allocation, ...] | None = ()
    held: frozenset[str] = frozenset()  # the PCI addresses of the GPUs seen in a configured cgroup
    declared: Declared | None = None  # what its manager allows; None until its filter has been read
    first_grants: frozenset[Grant] = frozenset()  # of uvm, by release 0.1.0, which recorded nothing else
    is_mig_current: bool = False  # the inventory's MIG instances were listed after the container started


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
    # `reconcile.expected` adds these, from the config and the state of the sources.
    awaits: str = ""  # the slow source that must answer first, if any
    ignored: str = ""  # why the container is ignored, if it is
    is_judged: bool = False  # we tell its wipes from decisions, and note the devices that others add
    desired: DesiredFilter = field(default_factory=DesiredFilter)

    @property
    def evidence(self) -> str:
        return f"{self.source}: {self.detail}" if self.source else "none"


def is_incidental(container: Container, entitlement: Entitlement) -> bool:
    """Whether the container has GPUs only because a privileged container gets every device."""
    is_named = entitlement.source in ("checkpoint", "config", "manager")
    if is_named or container.requests or container.injection.has_mounts:
        return False
    return not any(container.spec.allows(device.request, by_number=True) for device in entitlement.devices)
