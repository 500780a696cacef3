"""Decides the GPUs of a cgroup that matches a [[cgroups]] entry. The operator's config is trusted."""

from typing import NamedTuple

from reconciler.core import ids, nodes
from reconciler.core.findings import Code
from reconciler.core.inventory import Inventory
from reconciler.core.nodes import DeviceNode
from reconciler.entitlement import allotment
from reconciler.entitlement.model import Configured, Entitlement, Evidence


class Resolved(NamedTuple):
    entitlement: Entitlement | None  # None when it has no GPU
    pinned: frozenset[tuple[str, str]]  # as in `Observation.pinned`


def resolve(configured: Configured, evidence: Evidence) -> Resolved:
    inventory = evidence.inventory
    pinned, wants_nvml = frozenset[tuple[str, str]](), False
    if configured.listed is None:
        gpus, why = {gpu.node for gpu in inventory.gpus if gpu.address in evidence.held}, "seen in the cgroup"
        doubts = [
            Code.GPU_MISSING(f"the cgroup's GPU at {address} is not listed by the driver")
            for address in sorted(evidence.held - {gpu.address for gpu in inventory.gpus})
        ]
    else:
        pinned = _pin(configured.listed, evidence)
        replaced = {device_id for device_id, _ in pinned}
        listed = [i for i in configured.listed if i not in replaced] + sorted(
            address for _, address in pinned
        )
        found = allotment.resolve(listed, inventory, set())
        gpus, why, wants_nvml = set(found.nodes), "listed in the config", found.wants_nvml
        doubts = [Code.UNRESOLVED_ID(found.problem)] if found.unresolved else []
    if not gpus and not doubts:
        return Resolved(None, pinned)
    companions = (nodes.CONTROL, nodes.UVM, nodes.UVM_TOOLS) if gpus else ()
    devices = dict.fromkeys(inventory.devices(companions), "goes with any GPU")
    entitlement = Entitlement(
        "config",
        f"{configured.match}, GPUs {why}",
        devices | dict.fromkeys(inventory.devices(gpus), why),
        doubt=None if gpus else doubts[0],
        partial_doubts=tuple(doubts) if gpus else (),
        wants_nvml=wants_nvml,
        is_complete=not doubts,
        is_standing_order=configured.listed is not None,
    )
    return Resolved(entitlement, pinned)


def _pin(listed: tuple[str, ...], evidence: Evidence) -> frozenset[tuple[str, str]]:
    """Ties each index and "all" to the PCI addresses that it first meant.

    Otherwise their meaning would change when a GPU leaves the node.
    """
    recorded = evidence.recorded.pinned if evidence.recorded else ()
    pinned = {(device_id, address) for device_id, address in recorded if device_id in listed}
    known = {device_id for device_id, _ in pinned}
    inventory = evidence.inventory
    if ids.ALL in listed:
        addresses = [gpu.address for gpu in inventory.gpus if not gpu.excluded]
        pinned |= {
            (ids.ALL, address) for address in addresses + [gpu.address for gpu in inventory.unreadable]
        }
    for device_id in listed:
        if ids.is_bare_number(device_id) and device_id not in known:
            found = allotment.resolve([device_id], inventory, set())
            pinned |= {(device_id, _address(node, inventory)) for node in found.nodes}
    return frozenset(pinned)


def _address(node: DeviceNode, inventory: Inventory) -> str:
    return next(gpu.address for gpu in inventory.gpus if gpu.minor == node.minor)
