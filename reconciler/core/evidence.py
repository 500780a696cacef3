"""Everything that the decision about one container may depend on."""

from dataclasses import dataclass
from typing import NamedTuple

from reconciler.core.devices import Grant
from reconciler.core.inventory import Inventory
from reconciler.core.model import Allocation, Container, Manager, Node
from reconciler.core.record import NO_ACCESS, Access, Observation


class RuleSet(NamedTuple):
    """The character devices that one v1 list or one v2 program allows by number, without our grants."""

    numbers: frozenset[tuple[int, int]]  # major and minor; a minor of ANY is the whole major
    is_program: bool = False  # a v2 program never changes, whereas a v1 list can lose rules
    is_first: bool = False  # the program was loaded when the container was created


@dataclass(frozen=True, slots=True)
class Configured:
    """A [[cgroups]] entry that matches."""

    match: str
    listed: tuple[str, ...] | None
    held: frozenset[Node] = frozenset()
    absent: tuple[str, ...] = ()  # the PCI addresses of GPUs that it held, and that the driver now lacks


class Declared(NamedTuple):
    """What the rules on a workload's own cgroup allow, ignoring its parent cgroups."""

    nodes: frozenset[Node] = frozenset()  # only GPUs and control nodes are listed
    any_gpu: bool = False  # a wildcard allows the GPUs' whole major
    any_device: bool = False


class Managed(NamedTuple):
    """A workload whose manager writes its device rules."""

    manager: Manager
    declared: Declared | None  # None until its filter has been read
    may_add: bool  # the operator lets us add the control nodes


@dataclass(frozen=True, slots=True)
class Evidence:
    container: Container
    inventory: Inventory
    allocations: tuple[Allocation, ...] | None = ()  # None while the checkpoint cannot be read
    configured: Configured | None = None
    rules: tuple[RuleSet, ...] | None = ()  # None until the filter has been read
    recorded: Observation | None = None
    trust_mounts: bool = False  # --trust-mounts: unproven devices count as given
    access: Access = NO_ACCESS
    pod_allocations: tuple[Allocation, ...] = ()  # those of an earlier container with its name in its pod
    first_grants: frozenset[Grant] = frozenset()  # ours from before any observation was recorded
    is_mig_current: bool = False  # the inventory's MIG instances were listed after the container started
