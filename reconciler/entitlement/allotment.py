"""Which GPUs and MIG instances the kubelet's allocation, or a Docker device request, names."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace

from reconciler.core import ids, nodes
from reconciler.core.container import Allocation, Container
from reconciler.core.ids import Numbers, UnresolvedError
from reconciler.core.inventory import Inventory
from reconciler.core.nodes import DeviceNode
from reconciler.entitlement.spec import asked_of_hook

# In the driver's static table, each GPU instance is followed by its eight compute instances.
_FIRST_INSTANCE, _CAPS_PER_INSTANCE = 3, 9


@dataclass(frozen=True, slots=True)
class Allotment:
    """The devices that a list of ids names, and the ids that could not be resolved to a device."""

    nodes: frozenset[DeviceNode] = frozenset()
    unresolved: frozenset[str] = frozenset()
    problem: str = ""  # why the first unresolved id could not be resolved
    wants_nvml: bool = False
    is_disputed: bool = False  # the unresolved ids must not be taken to mean the GPUs that it was given

    def __bool__(self) -> bool:
        return bool(self.nodes or self.unresolved)

    def __or__(self, other: "Allotment") -> "Allotment":
        return Allotment(
            self.nodes | other.nodes,
            self.unresolved | other.unresolved,
            self.problem or other.problem,
            self.wants_nvml or other.wants_nvml,
            self.is_disputed or other.is_disputed,
        )

    def has_room_for(self, given: Set[DeviceNode]) -> bool:
        """Whether there is an unresolved id for each given GPU or MIG instance that no resolved id names."""
        unaccounted = given - self.nodes
        caps = [node.minor for node in unaccounted if nodes.is_instance(node)]
        gpu_instances = sum((minor - _FIRST_INSTANCE) % _CAPS_PER_INSTANCE == 0 for minor in caps)
        instances = max(gpu_instances, len(caps) - gpu_instances)
        return (
            not self.is_disputed
            and len(nodes.gpus_among(unaccounted)) <= len(self.unresolved)
            and instances <= sum(map(ids.is_mig, self.unresolved))
        )


def resolve(
    listed: Sequence[str], inventory: Inventory, candidates: Set[DeviceNode], numbers: Numbers = Numbers.INDEX
) -> Allotment:
    """Resolves as many of the ids as it can.

    `candidates` are the devices that the container may have been given. They show what a bare number means.
    """
    gpus = nodes.gpus_among(candidates)
    bare = [device_id for device_id in listed if ids.is_bare_number(device_id)]
    found = Allotment(frozenset(candidates if ids.ALL in listed else ()))
    for group in (bare, *([device_id] for device_id in listed if device_id not in bare)):
        try:
            if group is bare and bare and not inventory.unreadable:
                _check_order(gpus, inventory)
            found |= Allotment(frozenset(ids.resolve(group, inventory, gpus, numbers)))
        except UnresolvedError as error:
            found |= Allotment(unresolved=frozenset(group), problem=str(error), wants_nvml=error.wants_nvml)
    # With more GPUs than numbers, we have assumed that indices follow PCI order. NVML's order may differ.
    if bare and not inventory.nvml and len(gpus) > len(bare):
        found |= Allotment(wants_nvml=True)
    return found


def _check_order(gpus: Set[DeviceNode], inventory: Inventory) -> None:
    if not all(inventory.by_minor(gpu.minor) for gpu in gpus):
        raise UnresolvedError("a GPU has left the node, so an index may no longer mean what it did")


def requested(container: Container, inventory: Inventory, candidates: Set[DeviceNode]) -> Allotment:
    """The devices that Docker's `--gpus` names."""
    found = Allotment()
    for request in container.requests:
        count = min(request.gpu_count, len(inventory.gpus) + 1)
        listed = request.ids or ([ids.ALL] if count < 0 else list(map(str, range(count))))
        found |= resolve(listed, inventory, candidates)
    return found


def allocated(
    allocations: Sequence[Allocation], container: Container, inventory: Inventory, candidates: Set[DeviceNode]
) -> Allotment:
    """The devices that the kubelet has allocated to the container."""
    found = Allotment()
    for allocation in allocations:
        answered = _allocated(allocation, container, inventory, candidates)
        if answered.wants_nvml and not answered.unresolved:
            # NVIDIA's plugin keeps UUIDs as its own ids, even when it answers with indices.
            uuids = [device_id for device_id in allocation.device_ids if not ids.is_number(device_id)]
            answered = replace(answered, wants_nvml=resolve(uuids, inventory, set()).nodes != answered.nodes)
        found |= answered
    if all(each.listed is None and not each.paths for each in allocations):
        found |= _shared(allocations, inventory, candidates)
    return found


def _allocated(
    allocation: Allocation, container: Container, inventory: Inventory, candidates: Set[DeviceNode]
) -> Allotment:
    passed = {node for path in allocation.paths if (node := nodes.node_at(path)) and nodes.is_exclusive(node)}
    found = Allotment(frozenset(passed))
    has_device_specs = bool(nodes.gpus_among(passed))
    if allocation.listed is not None:
        listed = list(allocation.listed)
        if has_device_specs:
            # Device specs name the nodes exactly, so we can skip the ids that would need NVML.
            listed = [i for i in listed if not (ids.is_number(i) or i.startswith("mig-"))]
        if _is_overridden(container, listed):
            return found | _disputed(resolve(listed, inventory, candidates), inventory)
        return found | resolve(listed, inventory, candidates, Numbers.INDEX_OR_MINOR)
    if has_device_specs:
        return found
    exact = [device_id for device_id in allocation.device_ids if not ids.shared_gpu(device_id)]
    if _is_overridden(container, exact):
        return found | _disputed(resolve(exact, inventory, set(), Numbers.UNDOCUMENTED), inventory)
    return found | resolve(exact, inventory, candidates, Numbers.UNDOCUMENTED)


def _is_overridden(container: Container, listed: Iterable[str]) -> bool:
    """A pod can override the plugin's variable, and then its mounts say nothing about the allocation."""
    asked = asked_of_hook(container) if container.spec.hook else ()
    return bool(asked) and set(asked) != set(listed) and all(map(ids.is_well_formed, asked))


def _disputed(found: Allotment, inventory: Inventory) -> Allotment:
    """If an unresolved number is a valid index, a GPU that the pod chose must not take its place."""
    numbers = filter(ids.is_bare_number, found.unresolved)
    return found | Allotment(is_disputed=any(inventory.by_index(int(number)) for number in numbers))


def _shared(
    allocations: Sequence[Allocation], inventory: Inventory, candidates: Set[DeviceNode]
) -> Allotment:
    """HAMi's, Volcano's and gpushare's ids can name the wrong GPU, so they count only if it was given."""
    named = [{uuid for i in each.device_ids if (uuid := ids.shared_gpu(i))} for each in allocations]
    # The ids for memory and cores may be spread over every GPU of the node.
    uuids = min(filter(None, named), key=len, default=set[str]())
    found = resolve(sorted(uuids), inventory, set())
    if not found or found.nodes == nodes.gpus_among(candidates):
        return found
    problem = "its allocation has shared ids, and nothing confirms their GPU"
    return Allotment(unresolved=frozenset(uuids), problem=problem)
