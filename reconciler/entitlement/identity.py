"""Checks that a container's device numbers still refer to the same GPUs that it was given."""

from collections.abc import Mapping
from typing import NamedTuple

from reconciler.core import nodes
from reconciler.core.devices import Device, Driver
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Gpu, Inventory
from reconciler.core.nodes import DeviceNode
from reconciler.core.record import Observation
from reconciler.entitlement.model import Evidence


class Present(NamedTuple):
    devices: dict[DeviceNode, Device]  # with the current majors
    absent: list[Device]
    doubts: list[Finding]


def identities(evidence: Evidence, given: Mapping[DeviceNode, int]) -> frozenset[Gpu]:
    """The GPU that each given minor referred to when we first saw it, or at the last --trust-mounts."""
    recorded = {gpu.minor: gpu for gpu in evidence.recorded.gpus} if evidence.recorded else {}
    for node in nodes.gpus_among(given):
        recorded_gpu, current_gpu = recorded.get(node.minor), evidence.inventory.by_minor(node.minor)
        if current_gpu and (not recorded_gpu or _is_same(recorded_gpu, current_gpu) or evidence.trust_mounts):
            uuid = current_gpu.uuid or (
                recorded_gpu.uuid if recorded_gpu and _is_same(recorded_gpu, current_gpu) else ""
            )
            recorded[node.minor] = Gpu(current_gpu.address, current_gpu.minor, uuid)
    return frozenset(recorded.values())


def _is_same(recorded_gpu: Gpu, current_gpu: Gpu) -> bool:
    return (
        recorded_gpu.uuid == current_gpu.uuid
        if recorded_gpu.uuid and current_gpu.uuid
        else recorded_gpu.address == current_gpu.address
    )


def destroyed(evidence: Evidence, given: Mapping[DeviceNode, int]) -> frozenset[DeviceNode]:
    """The given MIG instances that we have seen gone. A later one with the same minors is someone else's."""
    instances = set(filter(nodes.is_instance, given))
    # A container that manages MIG is given every capability, whether or not an instance has it.
    if not instances or nodes.MIG_CONFIG in given or nodes.MIG_MONITOR in given:
        return frozenset()
    earlier = evidence.recorded.destroyed if evidence.recorded and not evidence.trust_mounts else frozenset()
    return earlier | (evidence.inventory.absent_instances & instances if evidence.is_mig_current else set())


def present(expected: Mapping[DeviceNode, int], observation: Observation, inventory: Inventory) -> Present:
    found = Present({}, [], [])
    recorded = {gpu.minor: gpu for gpu in observation.gpus}
    moved = []
    if gone := expected.keys() & observation.destroyed:
        message = f"the container's MIG instance {nodes.path_of(min(gone))} has been destroyed"
        found.doubts.append(Code.GPU_MISSING(message))
    for node, major in sorted(expected.items()):
        device = inventory.device(node)
        # A module reload destroys MIG instances and IMEX domains. Only nvidia-uvm is the same device under a
        # new major.
        if not device or (device.major != major and node.driver != Driver.UVM):
            moved += [node] if nodes.is_instance(node) else []
        elif nodes.is_gpu(node):
            _check_gpu(device, recorded.get(node.minor), inventory, found, vouched=observation.vouched)
        elif node not in gone:
            found.devices[node] = device
    if moved:
        found.doubts.append(
            Code.GPU_MISSING(
                f"the container's MIG instance {nodes.path_of(moved[0])} is from an earlier load of the "
                "driver"
            )
        )
    return found


def _check_gpu(
    device: Device, recorded_gpu: Gpu | None, inventory: Inventory, found: Present, *, vouched: bool
) -> None:
    current_gpu = inventory.by_minor(device.minor)
    unreadable = [
        gpu for gpu in inventory.unreadable if not recorded_gpu or gpu.address == recorded_gpu.address
    ]
    is_confirmed = (
        (not recorded_gpu or _is_same(recorded_gpu, current_gpu))
        if current_gpu
        else bool(unreadable and vouched)
    )
    if is_confirmed:
        found.devices[DeviceNode(device.driver, device.minor)] = device
        return
    name = f"the container's GPU {device.path}" + (f" ({_label(recorded_gpu)})" if recorded_gpu else "")
    if current_gpu:
        problem = (
            f"{name} has been replaced by another GPU with the same minor number ({_label(current_gpu)})"
        )
    elif unreadable:
        problem = f"{name} cannot be confirmed, because {'; '.join(map(str, unreadable))}"
    else:
        problem = f"{name} is not listed by the driver"
    found.doubts.append(Code.GPU_MISSING(problem))
    # Our grant stays while the GPU is only uncertain, but not if its minor now belongs to another PCI slot.
    if not (current_gpu and recorded_gpu and current_gpu.address != recorded_gpu.address):
        found.absent.append(device)


def _label(gpu: Gpu) -> str:
    return f"GPU{gpu.uuid.removeprefix('gpu')} at {gpu.address}" if gpu.uuid else f"at {gpu.address}"
