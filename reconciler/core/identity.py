"""Checks that a container's device numbers still refer to the same GPUs that it was given."""

from collections.abc import Mapping
from typing import NamedTuple

from reconciler.core import nodes
from reconciler.core.devices import Device, Driver
from reconciler.core.evidence import Evidence
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Gpu, Inventory
from reconciler.core.model import Node


class Present(NamedTuple):
    devices: dict[Node, Device]  # with the current majors
    absent: list[Device]
    doubts: list[Finding]


def identities(evidence: Evidence, given: Mapping[Node, int]) -> frozenset[Gpu]:
    """The GPU that each given minor referred to when we first saw it, or at the last --trust-mounts."""
    recorded = {gpu.minor: gpu for gpu in evidence.recorded.gpus} if evidence.recorded else {}
    for node in nodes.gpus_among(given):
        then, now = recorded.get(node.minor), evidence.inventory.by_minor(node.minor)
        if now and (not then or _is_same(then, now) or evidence.trust_mounts):
            uuid = now.uuid or (then.uuid if then and _is_same(then, now) else "")
            recorded[node.minor] = Gpu(now.address, now.minor, uuid)
    return frozenset(recorded.values())


def _is_same(then: Gpu, now: Gpu) -> bool:
    return then.uuid == now.uuid if then.uuid and now.uuid else then.address == now.address


def present(
    expected: Mapping[Node, int], gpus: frozenset[Gpu], inventory: Inventory, *, vouched: bool
) -> Present:
    found = Present({}, [], [])
    recorded = {gpu.minor: gpu for gpu in gpus}
    moved = []
    for node, major in sorted(expected.items()):
        device = inventory.device(node)
        # A module reload destroys MIG instances and IMEX domains. Only nvidia-uvm is the same device under a
        # new major.
        if not device or (device.major != major and node.driver != Driver.UVM):
            moved += [node] if nodes.is_instance(node) else []
        elif not nodes.is_gpu(node):
            found.devices[node] = device
        else:
            _check_gpu(device, recorded.get(node.minor), inventory, found, vouched=vouched)
    if moved:
        found.doubts.append(
            Code.GPU_MISSING(
                f"the container's MIG instance {nodes.path_of(moved[0])} is from an earlier load of the "
                "driver"
            )
        )
    return found


def _check_gpu(
    device: Device, then: Gpu | None, inventory: Inventory, found: Present, *, vouched: bool
) -> None:
    now = inventory.by_minor(device.minor)
    unreadable = [gpu for gpu in inventory.unreadable if not then or gpu.address == then.address]
    is_confirmed = (not then or _is_same(then, now)) if now else bool(unreadable and vouched)
    if is_confirmed:
        found.devices[Node(device.driver, device.minor)] = device
        return
    name = f"the container's GPU {device.path}" + (f" ({_label(then)})" if then else "")
    if now:
        problem = f"{name} has been replaced by another GPU with the same minor number ({_label(now)})"
    elif unreadable:
        problem = f"{name} cannot be confirmed, because {'; '.join(map(str, unreadable))}"
    else:
        problem = f"{name} is not listed by the driver"
    found.doubts.append(Code.GPU_MISSING(problem))
    # Our grant stays while the GPU is only uncertain, but not if its minor now belongs to another PCI slot.
    if not (now and then and now.address != then.address):
        found.absent.append(device)


def _label(gpu: Gpu) -> str:
    return f"GPU{gpu.uuid.removeprefix('gpu')} at {gpu.address}" if gpu.uuid else f"at {gpu.address}"
