"""Finds the devices that a container was meant to have or can see, but may not open. Pure.

We grant none of these, and only `explain` and `doctor` report them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reconciler.base.text import first_of
from reconciler.core import nodes
from reconciler.core.actual import Actual
from reconciler.core.devices import CHAR, OTHER_MAJOR, OTHER_MINOR, READ, RW, WRITE, Request, witnesses
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Inventory
from reconciler.core.model import Container, Entitlement, Node

_MAX_NAMED = 8
_HOW_TO_GIVE = (
    "A volume or mknod gives no access. If the container should have the device, recreate it with --device, "
    "--gpus or CDI."
)


class SeenNode(NamedTuple):
    path: str
    request: Request
    is_hosts: bool  # it is there only because a whole directory of the host's /dev is mounted

    @property
    def label(self) -> str:
        return f"{self.path} ({self.request.major}:{self.request.minor})"


def findings(
    container: Container,
    entitlement: Entitlement,
    inventory: Inventory,
    actual: Actual,
    seen: Sequence[SeenNode],
) -> Iterator[Finding]:
    spec, injection = container.spec, container.injection
    # Other findings cover these.
    known = (*entitlement.devices, *entitlement.released, *entitlement.absent, *entitlement.unproven)
    known += (*entitlement.unallocated, *inventory.devices(injection.nodes))
    covered = {device.request for device in known}
    paths = {device.path for device in known}

    def was_lost(point: Request) -> bool:
        each_way = (point._replace(access=bit) for bit in (READ, WRITE))
        return any(spec.allows(each, by_number=True) and not actual.allows(each) for each in each_way)

    in_spec = witnesses(rule for allow, rule in spec.rules if allow and rule.access & RW) - covered
    lost = {point for point in in_spec if point.major not in (0, OTHER_MAJOR) and was_lost(point)}
    if lost:
        labels = {node.request: node.label for node in seen}
        named = [labels.get(point) or _number(point) for point in sorted(lost)]
        yield Code.DEVICE_LOST(
            f"the container has lost {first_of(named, _MAX_NAMED)}, which its OCI spec allows"
        )

    gpus, others = [], []
    for node in (each for each in seen if each.request not in covered | lost and each.path not in paths):
        if _is_for_gpu_work(node.request, inventory):
            gpus += [] if actual.allows(node.request) else [node.label]
        elif not (
            node.is_hosts or any(actual.allows(node.request._replace(access=b)) for b in (READ, WRITE))
        ):
            others.append(node.label)
    if closed := gpus + others:
        message = f"the container sees {first_of(closed, _MAX_NAMED)}, but may not open it"
        finding = Code.NODE_NOT_ALLOWED(message if len(closed) == 1 else f"{message[:-2]}them", _HOW_TO_GIVE)
        # A container that has its own GPUs is meant to be kept from the others.
        yield finding._replace(severity="info") if entitlement.devices and not others else finding


def _is_for_gpu_work(request: Request, inventory: Inventory) -> bool:
    found = (Node(d.driver, d.minor) for d in inventory.numbered([request[1:3]]) if request.kind == CHAR)
    return any(nodes.is_gpu(node) or node in (nodes.CONTROL, nodes.UVM) for node in found)


def _number(point: Request) -> str:
    return f"{point.major}:{'*' if point.minor == OTHER_MINOR else point.minor}"
