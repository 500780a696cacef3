"""Decides which devices a container is expected to have.

A device was given if the OCI spec allows it, if our record lists it, or if a hook's mount and rule show it
(see `hook`). The container is expected to have those devices, with its GPUs and MIG instances limited to
the kubelet's allocation, and less those that were released (see `losses`). Asking for a device grants
nothing.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from reconciler.core import ids, nodes
from reconciler.core.container import Allocation
from reconciler.core.devices import ANY, Device, Driver
from reconciler.core.findings import Code, Finding
from reconciler.core.nodes import DeviceNode
from reconciler.core.record import Access, Observation
from reconciler.entitlement import allotment, configured, diagnosis, identity
from reconciler.entitlement import spec as specs
from reconciler.entitlement.allotment import Allotment
from reconciler.entitlement.hook import Given, HookTraces
from reconciler.entitlement.model import Entitlement, Evidence

# Every runtime allows some of these: any major for mknod, and memory, terminal and misc devices.
_RUNTIMES_MAJORS = (ANY, 1, 5, 10, 136)


class Decision(NamedTuple):
    entitlement: Entitlement
    observation: Observation | None  # what to record; None for a container that has nothing to do with GPUs


def decide(evidence: Evidence) -> Decision:
    """The decision depends only on the evidence. Recording the returned observation does not change it."""
    container, inventory, recorded = evidence.container, evidence.inventory, evidence.recorded
    # The decision is provisional until we have read both the filter and the drivers' majors.
    is_observed = evidence.rules is not None and bool(inventory.registered)
    if _has_no_gpu_evidence(evidence):
        return Decision(
            Entitlement(notes=container.notes, is_complete=is_observed and inventory.loaded), None
        )
    allocations = _allocations(evidence)
    in_spec = specs.nodes_in(evidence)
    traces = HookTraces(evidence, in_spec)
    allotted = _allotted(evidence, allocations or (), traces)
    requested = allotment.requested(container, inventory, traces.candidates)
    given = _in_scope(evidence, traces.given(allotted.nodes | requested.nodes))
    # A privileged agent that never uses a GPU must not become unknown when a GPU leaves the node.
    incidental = specs.by_privilege(container.spec, in_spec) - traces.mounted
    lasting = {node: major for node, major in given.nodes.items() if node not in incidental}
    observation = Observation(
        given=_as_devices(lasting),
        unproven=_as_devices(given.unproven),
        gpus=identity.identities(evidence, lasting),
        allocations=allocations,
        allotted=allotted.nodes if allotted and not (allotted.unresolved or allotted.wants_nvml) else None,
        vouched=evidence.trust_mounts or bool(recorded and recorded.vouched),
        destroyed=identity.destroyed(evidence, lasting),
    )
    found = _entitlement(evidence, given, allotted, observation, in_spec | traces.listed_without_rule)
    found = _with_moved(found, evidence, lasting)
    if evidence.configured and not (allotted or nodes.gpus_among(given.nodes) or found.partial_doubts):
        by_config, pinned = configured.resolve(evidence.configured, evidence)
        found = replace(by_config, devices={**found.devices, **by_config.devices}) if by_config else found
        observation = replace(observation, pinned=pinned)
    found = _less_released(found, evidence.access)

    # Docker's device request matters only if the hook's mount or rule is gone.
    needs_request = bool(given.unproven) or (container.injection.has_new_root and not given.nodes)
    found = replace(
        found,
        devices=dict(sorted(found.devices.items())),
        notes=(
            *container.notes,
            *(diagnosis.notes(evidence, given, allotted) if inventory.loaded else ()),
            *diagnosis.released(evidence, found.released),
        ),
        wants_nvml=found.wants_nvml or allotted.wants_nvml or (requested.wants_nvml and needs_request),
        is_complete=found.is_complete and is_observed and inventory.loaded,
    )
    is_worth_recording = recorded or given.has_nodes or allocations or observation.pinned
    return Decision(found, observation if is_observed and is_worth_recording else recorded)


def _has_no_gpu_evidence(evidence: Evidence) -> bool:
    """Whether nothing connects the container to a GPU. This is true of most containers on a node."""
    container, spec = evidence.container, evidence.container.spec
    return not (
        evidence.recorded
        or evidence.allocations
        or evidence.pod_allocations
        or container.injection.late_nodes
        or evidence.configured
        or container.requests
        or container.injection.has_mounts
        or spec.env
        or spec.listed_by_mount
        or spec.nodes
        or any(allow and rule.major not in _RUNTIMES_MAJORS for allow, rule in spec.rules)
        or any(rules.numbers for rules in evidence.rules or ())
    )


def _allocations(evidence: Evidence) -> tuple[Allocation, ...] | None:
    """The first readable allocation is final for the run.

    The kubelet recreates a lost checkpoint without the running pods, and may then book other GPUs for them
    without handing those over.
    """
    recorded = evidence.recorded.allocations if evidence.recorded else None
    if recorded and not any(allocation.broken for allocation in recorded):
        return recorded
    # The pod's earlier allocation counts only once we know that the checkpoint has no newer one.
    listed = evidence.allocations
    return recorded if listed is None else listed or recorded or evidence.pod_allocations or ()


def _less_released(found: Entitlement, access: Access) -> Entitlement:
    if not access.released or found.is_standing_order:
        return found
    released = {*found.released, *(device for device in found.devices if device.pair in access.released)}
    devices = {device: why for device, why in found.devices.items() if device not in released}
    stale = tuple(device for device in found.stale if device in devices)
    return replace(found, devices=devices, released=tuple(sorted(released)), stale=stale)


def _with_moved(found: Entitlement, evidence: Evidence, given: Mapping[DeviceNode, int]) -> Entitlement:
    """A grant of uvm's new major is of no use until the container has a node with that major."""
    container = evidence.container
    moved = {
        d: node for d in found.devices if given.get(node := DeviceNode(d.driver, d.minor), d.major) != d.major
    }
    needed = (device for device, node in moved.items() if node == nodes.UVM and container.spec.wants_cuda)
    stale = tuple(device for device in needed if device.pair not in container.injection.late_nodes)
    return replace(found, moved=tuple(sorted(moved)), stale=stale) if moved else found


def _allotted(evidence: Evidence, allocations: tuple[Allocation, ...], traces: HookTraces) -> Allotment:
    """An id keeps the meaning that it first had, since indices shift when a GPU leaves the node."""
    recorded = evidence.recorded
    if recorded and recorded.allotted is not None and recorded.allocations == allocations:
        return Allotment(recorded.allotted)
    return allotment.allocated(allocations, evidence.container, evidence.inventory, traces.candidates)


def _in_scope(evidence: Evidence, given: Given) -> Given:
    """Drops DRM nodes if nothing else points to NVIDIA, because they may be another vendor's."""
    spec = evidence.container.spec
    has_nvidia = any(node.driver != Driver.DRM for node in (*given.nodes, *given.unproven, *given.withheld))
    return given if has_nvidia or spec.hook or specs.tegra(spec, evidence.inventory) else Given({}, {}, set())


def _as_devices(majors: Mapping[DeviceNode, int]) -> frozenset[Device]:
    return frozenset(Device(n.driver, major, n.minor, nodes.path_of(n)) for n, major in majors.items())


def _entitlement(
    evidence: Evidence,
    given: Given,
    allotted: Allotment,
    observation: Observation,
    in_spec: Mapping[DeviceNode, int],
) -> Entitlement:
    container, inventory = evidence.container, evidence.inventory
    tegra = specs.tegra(container.spec, inventory)
    others = (
        tegra + specs.infiniband(container.spec, inventory)
        if given.nodes or tegra or container.spec.hook
        else []
    )
    source, detail = _source(evidence, given, allotted, observation, in_spec, has_others=bool(others))
    if doubt := _doubt(evidence, given, allotted, observation, has_tegra=bool(tegra)):
        return Entitlement(source or "checkpoint", doubt.message, doubt=doubt)

    expected = dict(given.nodes)
    # Nothing can be granted of a driver that is not loaded.
    unproven = {node: major for node, major in given.unproven.items() if inventory.device(node)}
    if allotted and not allotted.unresolved:
        expected, unproven = (
            {n: major for n, major in each.items() if n in allotted.nodes or not nodes.is_exclusive(n)}
            for each in (expected, unproven)
        )
        if all(node in expected for node in allotted.nodes):
            unproven.pop(nodes.ALL_CAPS, None)
    # A released device is in no doubt either, as when a faulty GPU is closed and then leaves the node.
    released = {n: m for n, m in (unproven | expected).items() if (m, n.minor) in evidence.access.released}
    unproven = {node: major for node, major in unproven.items() if node not in released}
    kept = {node: major for node, major in expected.items() if node not in released}
    present = identity.present(kept, observation, inventory)

    def why(node: DeviceNode) -> str:
        if allotted and nodes.is_exclusive(node):
            return "allocated by the kubelet"
        return "in the OCI spec" if node in in_spec else "given by a hook"

    devices = {device: why(node) for node, device in present.devices.items()}
    devices |= dict.fromkeys(others, "in the OCI spec")
    doubts = [*present.doubts, *diagnosis.unproven(evidence, unproven)]
    return Entitlement(
        source,
        detail,
        devices,
        withheld=bool(source) and not (devices or doubts or released),
        partial_doubts=tuple(doubts),
        absent=tuple(present.absent),
        unproven=tuple(sorted(inventory.devices(unproven))),
        is_complete=True,
        has_only_unallocated_gpus=bool(nodes.gpus_among(given.nodes)) and not nodes.gpus_among(expected),
        released=tuple(_as_devices(released)),
        unallocated=tuple(sorted(inventory.devices(nodes.gpus_among(given.nodes) - expected.keys()))),
    )


def _doubt(
    evidence: Evidence, given: Given, allotted: Allotment, observation: Observation, *, has_tegra: bool
) -> Finding | None:
    """A finding that prevents any decision about the container's devices, or None."""
    inventory = evidence.inventory
    if not inventory.loaded and not has_tegra and (given.nodes or given.unproven):
        return Code.GPU_MISSING("the container has NVIDIA device nodes, but no NVIDIA driver is loaded")
    for allocation in observation.allocations or ():
        if allocation.broken:
            return Code.UNRESOLVED_ID(
                f"the AllocResp of {allocation.resource} in the kubelet checkpoint is unreadable: "
                f"{allocation.broken}"
            )
        if ids.TEGRA in allocation.device_ids and not has_tegra:
            return Code.UNRESOLVED_ID(
                "the container was allocated the Tegra GPU, but its OCI spec lists no Tegra device node"
            )
    if allotted.unresolved and not (given.has_nodes and allotted.has_room_for(given.nodes.keys())):
        return Code.UNRESOLVED_ID(allotted.problem)
    gone = [node for node in nodes.gpus_among(allotted.nodes) if not inventory.by_minor(node.minor)]
    if gone and not given.has_nodes:
        return Code.UNRESOLVED_ID(
            f"the container was allocated {nodes.path_of(min(gone))}, but this node has no such GPU"
        )
    return None


def _source(
    evidence: Evidence,
    given: Given,
    allotted: Allotment,
    observation: Observation,
    in_spec: Mapping[DeviceNode, int],
    *,
    has_others: bool,
) -> tuple[str, str]:
    """The source and the detail for the report's `evidence` field. Both are empty if there is no source."""
    allocations = observation.allocations or ()
    if allotted or any(ids.TEGRA in each.device_ids for each in allocations):
        return "checkpoint", f"allocation of {', '.join(sorted({each.resource for each in allocations}))}"
    by_hook = {*given.nodes, *given.unproven} - in_spec.keys()
    details = ["devices in the OCI spec"] if given.nodes.keys() & in_spec.keys() or has_others else []
    if evidence.container.requests:
        details.append("Docker's device request")
    elif by_hook:
        details.append("devices that a hook gave it")
    elif given.withheld and not details:
        return "hook", "it mounted the nodes, but granted nothing"
    is_recorded = evidence.container.requests or nodes.gpus_among(in_spec) or not by_hook
    return ("runtime" if is_recorded else "hook", " and ".join(details)) if details else ("", "")


def for_rootless(found: Entitlement) -> Entitlement:
    """Takes the usual decision, for which the container's mounts stood in for its OCI spec."""
    if not found.source or found.doubt:
        return found
    # No filter shows that file permissions keep a device closed, yet the container must not pass for ok.
    closed = tuple(note for note in found.notes if note.code == Code.NODE_PERMISSIONS.code)
    return replace(
        found,
        detail="devices mounted in a rootless container",
        devices=dict.fromkeys(found.devices, "mounted from the host's /dev"),
        notes=tuple(note for note in found.notes if note not in closed),
        partial_doubts=(*found.partial_doubts, *closed),
    )
