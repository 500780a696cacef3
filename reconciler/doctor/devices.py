"""Finds the devices that a container was meant to have or can see, but may not open, or soon will not.

We grant none of these, and only `explain` and `doctor` report them.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial

from reconciler.base.children import run_calls
from reconciler.base.errors import GoneError, UnreadableError, reason
from reconciler.base.text import first_of
from reconciler.core import nodes
from reconciler.core.container import Container
from reconciler.core.devices import (
    CHAR,
    OTHER_MAJOR,
    OTHER_MINOR,
    READ,
    RW,
    WRITE,
    Number,
    Request,
    witnesses,
)
from reconciler.core.filters import ActualFilter, DesiredFilter
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Inventory
from reconciler.core.nodes import DeviceNode
from reconciler.core.platforms import DXG
from reconciler.entitlement.model import Entitlement
from reconciler.prevention.policy import NUMERIC_ENTRIES
from reconciler.prevention.preventer import Preventer
from reconciler.reconcile import lookups
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import ContainerState, TrackedContainer
from reconciler.sources.devicenodes import SeenNode, list_nodes, named_by, number_at

_MAX_NAMED = 8
_MAX_CONTAINERS = 5
_NOT_IN_SPEC = "A hook or another program allowed these devices, so the runtime never told systemd of them."
_ONLY_LINKS = (
    "This systemd ignores a device without a link in /dev/char, under any runc. Create each link, and then "
    "recreate the containers."
)
_ASK_AGAIN = "Fix what could not be read, and run `reconciler doctor` again."


async def closed_devices(engine: Engine, states: Iterable[ContainerState]) -> list[Finding]:
    host, paths = engine.host, engine.host.config.paths
    host_devs = _file_systems("/dev", *paths.dev_directories)
    dxg = number_at(named_by(paths, DXG))
    containers = filter(None, (engine.registry.at(state.cgroup.path) for state in states))
    subjects = [tracked for tracked in containers if _is_worth_a_look(tracked)]
    calls = {}
    for index, tracked in enumerate(subjects):
        description = tracked.state.description
        assert description
        assert description.init
        volumes = [mount.destination for mount in description.spec.node_mounts]
        calls[index] = partial(list_nodes, paths.proc, description.init, [*volumes, "/dev"], host_devs)
    listed = await run_calls(calls, host.config.source_timeout)

    found: dict[TrackedContainer, list[Finding]] = {}
    for index, tracked in enumerate(subjects):
        state, nodes = tracked.state, listed[index]
        assert state.container
        # The audit has already reported a filter that cannot be read.
        with suppress(GoneError, UnreadableError, OSError):
            actual = await engine.filters.use(tracked, lambda opened: opened.read(DesiredFilter()))
            seen = [] if isinstance(nodes, Exception) else nodes
            if own := list(_closed(state.container, state.entitlement, host.inventory, actual, seen, dxg)):
                found[tracked] = own
    if not host.docker.health.is_down:  # the audit did not ask for the name of a container without GPUs
        await lookups.inspect_all(
            engine, [t for t in found if lookups.wants_docker(engine, t, regardless=True)]
        )
    return [
        finding._replace(message=f"{container.label}: {finding.message}", container=container.id)
        for tracked, findings in found.items()
        if (container := tracked.state.container)
        for finding in findings
    ]


def _file_systems(*directories: str) -> set[int]:
    return {os.stat(directory).st_dev for directory in directories if os.path.isdir(directory)}


def _is_worth_a_look(tracked: TrackedContainer) -> bool:
    description = tracked.state.description
    is_running = bool(description and description.has_bundle and not description.sandbox)
    return is_running and not tracked.state.entitlement.doubt


def _closed(
    container: Container,
    entitlement: Entitlement,
    inventory: Inventory,
    actual: ActualFilter,
    seen: Sequence[SeenNode],
    dxg: Number | None,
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
        if _is_for_gpu_work(node.request, inventory, dxg):
            gpus += [] if actual.allows(node.request) else [node.label]
        elif not (
            node.is_hosts or any(actual.allows(node.request._replace(access=b)) for b in (READ, WRITE))
        ):
            others.append(node.label)
    if closed := gpus + others:
        message = f"the container sees {first_of(closed, _MAX_NAMED)}, but may not open it"
        # --gpus is no cure on WSL2, because we cannot keep what the hook grants there.
        hint = (
            "Having the device node gives no access. If the container should have the device, "
            f"{_how_to_give(container, with_hook=bool(gpus) and not dxg)}."
        )
        finding = Code.NODE_NOT_ALLOWED(message if len(closed) == 1 else f"{message[:-2]}them", hint)
        # A container that has its own GPUs is meant to be kept from the others.
        yield finding._replace(severity="info") if entitlement.devices and not others else finding


def _how_to_give(container: Container, *, with_hook: bool = False) -> str:
    if container.pod:
        return "request it from a device plugin or through CDI, and recreate the pod"
    has_flag = with_hook and container.runtime in ("docker", "containerd")
    return f"recreate the container with {'--gpus, ' if has_flag else ''}--device or CDI"


def _is_for_gpu_work(request: Request, inventory: Inventory, dxg: Number | None) -> bool:
    if request.kind == CHAR and request[1:3] == dxg:
        return True
    found = (
        DeviceNode(d.driver, d.minor) for d in inventory.numbered([request[1:3]]) if request.kind == CHAR
    )
    return any(nodes.is_gpu(node) or node in (nodes.CONTROL, nodes.UVM) for node in found)


def _number(point: Request) -> str:
    return f"{point.major}:{'*' if point.minor == OTHER_MINOR else point.minor}"


async def others_at_risk(engine: Engine) -> list[Finding]:
    preventer = Preventer(engine)
    losses: dict[str, dict[TrackedContainer, list[str]]] = {}  # by hint
    with closing(preventer.systemd):
        for tracked in list(engine.registry):
            try:
                found = await _losses(engine, preventer, tracked)
            except GoneError:
                continue
            except (UnreadableError, OSError) as error:
                # The audit has already said so of a GPU container.
                found = {} if tracked.state.is_reported else {f"cannot tell: {reason(error)}": _ASK_AGAIN}
            for loss, hint in found.items():
                losses.setdefault(hint, {}).setdefault(tracked, []).append(loss)
            if preventer.systemd.health.is_down:  # otherwise every container would wait for its own timeout
                break
    if not engine.host.docker.health.is_down:  # the audit did not ask for these containers' names
        named = {tracked for harmed in losses.values() for tracked in list(harmed)[:_MAX_CONTAINERS]}
        await lookups.inspect_all(
            engine, [t for t in named if lookups.wants_docker(engine, t, regardless=True)]
        )
    return [_at_risk(harmed, hint) for hint, harmed in losses.items()]


def _at_risk(harmed: Mapping[TrackedContainer, Sequence[str]], hint: str) -> Finding:
    listed = [f"{_name(tracked)} ({first_of(lost, _MAX_CONTAINERS)})" for tracked, lost in harmed.items()]
    message = "a reload of systemd may take devices that the reconciler does not restore"
    return Code.OTHER_DEVICES_AT_RISK(f"{message}: {first_of(listed, _MAX_CONTAINERS)}", hint)


def _name(tracked: TrackedContainer) -> str:
    container = tracked.state.container
    return container.label if container else tracked.cgroup.path


async def _losses(engine: Engine, preventer: Preventer, tracked: TrackedContainer) -> dict[str, str]:
    """The rules that a reload would end, each with the hint that keeps it."""
    state, container = tracked.state, tracked.state.container
    if not container or not (policy := await preventer.policy(tracked)):
        return {}
    actual = await engine.filters.use(tracked, lambda opened: opened.read(DesiredFilter()))
    # A GPU container's own report covers the GPUs' drivers, and prevention keeps what its spec allows.
    covered = {*engine.host.inventory.majors.values(), *(each.major for each in state.entitlement.devices)}
    found = {}
    for rule in policy.would_end(container.spec, actual):
        if not container.spec.allows(Request(*rule)):
            if not (state.is_reported and rule.major in covered):
                found[str(rule)] = f"{_NOT_IN_SPEC} To keep them, {_how_to_give(container)}."
        elif not state.is_reported:
            is_old = policy.version < NUMERIC_ENTRIES
            found[str(rule)] = _ONLY_LINKS if is_old else Code.OTHER_DEVICES_AT_RISK.hint
    return found
