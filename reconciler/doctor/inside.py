"""Finds faults that are visible only inside a container: in its device nodes, libraries and processes.

No program from a container's image is run.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from reconciler.base.children import run_calls
from reconciler.base.errors import GoneError, UnreadableError, reason
from reconciler.base.text import first_of
from reconciler.core import nodes, permissions
from reconciler.core.container import Container
from reconciler.core.devices import DYNAMIC_DRIVERS, Device, Driver
from reconciler.core.findings import Code, Finding
from reconciler.core.inventory import Inventory
from reconciler.core.nodes import DeviceNode
from reconciler.core.permissions import R_OK, W_OK, Permissions, User
from reconciler.doctor import nodefacts
from reconciler.doctor.libraries import Libraries, Library, read_libraries
from reconciler.doctor.processes import Members, read_members
from reconciler.doctor.visible import hidden_gpus
from reconciler.entitlement import diagnosis
from reconciler.entitlement.model import Entitlement, is_incidental
from reconciler.reconcile.state import ContainerState
from reconciler.sources import nvml
from reconciler.sources.devicenodes import NodeFile, NodeView, read_nodes
from reconciler.sources.host import Host

_PARTS = _NODES, _LIBRARIES, _PROCESSES = "device nodes", "libraries", "processes"

_VERSION = re.compile(r"\.so\.([0-9]{3,4}(?:\.[0-9]{1,4}){1,2})$")
_MAX_NAMED = 8
_LONGEST_PATH = 200


class InspectedContainer(NamedTuple):
    """A container that has NVIDIA devices, with the facts about the host that the checks need."""

    container: Container
    entitlement: Entitlement
    inventory: Inventory
    driver_version: str | None
    host_has_uvm: bool
    excess: Sequence[Device]
    named_pid: int | None

    @property
    def places(self) -> dict[Device, str]:
        """The path of each device in the container. A path that the spec masks with /dev/null is left out."""
        spec = self.container.spec
        devices = [d for d in self.entitlement.devices if d.driver in (Driver.GPU, *DYNAMIC_DRIVERS)]
        devices += self.inventory.devices((nodes.CONTROL, nodes.UVM))
        listed = {(node.major, node.minor): node.path for node in spec.nodes}
        masked = {mount.destination for mount in spec.node_mounts if mount.source == "/dev/null"}
        paths = {device: listed.get((device.major, device.minor), device.path) for device in devices}
        return {device: path for device, path in paths.items() if path not in masked}

    @property
    def wants_cuda(self) -> bool:
        is_tegra = any(device.driver == Driver.TEGRA for device in self.entitlement.devices)  # it has no uvm
        return not is_tegra and self.container.spec.wants_cuda


def _faults(
    subject: InspectedContainer, view: NodeView | None, libraries: Libraries | None, members: Members
) -> Iterator[Finding]:
    """`view` or `libraries` is None if it could not be read."""
    is_named = any(member.pid == subject.named_pid for member in members.listed)
    may_use_gpu = is_named or (libraries and libraries.picked)
    if is_incidental(subject.container, subject.entitlement) and not may_use_gpu:
        return  # an agent that never uses a GPU
    if view:
        places = subject.places
        present = {device: view.files[path] for device, path in places.items() if path in view.files}
        yield from _missing(subject, places, present)
        yield from _stale(subject, present)
        yield from _permission_findings(subject, view.user, members, present)
    if libraries and subject.driver_version and (not view or view.files):
        for library in libraries.picked:
            yield from _mismatch(subject, library, subject.driver_version)
    if subject.wants_cuda:
        yield from _variables(subject, members)


def _node(device: Device) -> DeviceNode:
    return DeviceNode(device.driver, device.minor)


def _is_required(subject: InspectedContainer, device: Device) -> bool:
    """Whether GPU programs need the device. Most work without modeset and uvm-tools, for example."""
    node = _node(device)
    if nodes.is_instance(node):
        # A container that manages MIG may be allowed hundreds of capabilities that have no node.
        return not subject.container.injection.all_caps
    return nodes.is_gpu(node) or node == nodes.CONTROL or (node == nodes.UVM and subject.wants_cuda)


def _missing(
    subject: InspectedContainer, places: Mapping[Device, str], present: Mapping[Device, NodeFile]
) -> Iterator[Finding]:
    container, spec = subject.container, subject.container.spec
    has_gpu = any(nodes.is_gpu(_node(device)) for device in present)

    def was_put_there(device: Device) -> bool:
        """Whether a node was created for it. A rule alone, as from --device-cgroup-rule, creates none."""
        if subject.entitlement.source == "manager":
            return False  # its mounts were read just now, and may be at any path
        is_listed = any(node.path == places[device] for node in spec.nodes)
        is_by_hook = _node(device) in container.injection.nodes or not spec.allows(device.request)
        return device in subject.entitlement.devices and (is_listed or is_by_hook)

    absent = [device for device in places if device not in present and _is_required(subject, device)]
    if lost := [device for device in absent if was_put_there(device)]:
        yield Code.MISSING_NODE(f"the container was given {_paths(lost)}, but has no such device node now")
    if not has_gpu:
        return
    never_given = {_node(device) for device in absent if device not in lost}
    remedy = "Add the device node to the container's devices or to its CDI spec, and recreate the container."
    if subject.entitlement.source == "manager":
        remedy = "Add the node to the container's config, and restart the container."
    if nodes.CONTROL in never_given:
        yield Code.MISSING_NODE(
            "the container has a GPU but no /dev/nvidiactl, so neither nvidia-smi nor CUDA works", remedy
        )
    if subject.wants_cuda and not subject.inventory.device(nodes.UVM):
        yield Code.MISSING_UVM("the container cannot use CUDA, because the nvidia-uvm module is not loaded")
    if nodes.UVM in never_given:
        if not subject.host_has_uvm:
            remedy = Code.MISSING_UVM.hint
        elif container.injection.nodes:
            remedy = "Recreate the container, with compute among its NVIDIA_DRIVER_CAPABILITIES."
        yield Code.MISSING_UVM(
            "the container has a GPU but no /dev/nvidia-uvm: nvidia-smi works, but CUDA does not", remedy
        )


def _stale(subject: InspectedContainer, present: Mapping[Device, NodeFile]) -> Iterator[Finding]:
    reported = (*subject.entitlement.notes, *subject.entitlement.partial_doubts)
    if any(finding.code == Code.STALE_CONTAINER_NODE.code for finding in reported):
        return  # already reported, from the spec or the mounts
    stale = {d: file for d, file in present.items() if (file.major, file.minor) != (d.major, d.minor)}
    if stale:
        listed = [f"{d.path} ({file.major}:{file.minor}, now {d.number})" for d, file in stale.items()]
        hint = diagnosis.stale_node_hint(subject.container, set(map(_node, stale)))
        # Recreating the node does not help if the container may not open the device.
        if not stale.keys() <= subject.entitlement.devices.keys():
            hint = "Recreate the container with that device, and do not run mknod inside the container."
        yield Code.STALE_CONTAINER_NODE(
            f"the container's device nodes have stale numbers: {first_of(listed, _MAX_NAMED)}", hint
        )


def _permission_findings(
    subject: InspectedContainer, first: User, members: Members, present: Mapping[Device, NodeFile]
) -> Iterator[Finding]:
    required = {device: file for device, file in present.items() if _is_required(subject, device)}
    if on_nodev := [device for device, file in required.items() if file.is_nodev]:
        message = f"the container cannot open {_paths(on_nodev)}, because the mount has the nodev option"
        yield Code.NODE_PERMISSIONS(message, "Recreate the container without that mount option.")
    named = {member.user for member in members.listed if member.pid == subject.named_pid}
    owners, findings = {first: "the container"}, []
    for member in members.listed:
        owners.setdefault(member.user, member.label)
    for user, owner in owners.items():
        if finding := _closed_to(
            subject.container, owner, user, required, has_switched=user.uid != first.uid
        ):
            # Where something has the GPU open, another user is likelier a helper, such as a web server.
            is_helper = members.has_device_open and user not in (first, *named)
            findings.append(finding._replace(severity="info") if is_helper else finding)
    yield from findings[:_MAX_NAMED]


def _closed_to(
    container: Container, owner: str, user: User, required: Mapping[Device, NodeFile], *, has_switched: bool
) -> Finding | None:
    unopenable = {
        device: file.permissions
        for device, file in required.items()
        if not permissions.allows(
            file.permissions, user, R_OK if device.driver == Driver.CAPS else R_OK | W_OK
        )
    }
    if not unopenable:
        return None
    listed = [f"{device.path} ({p.mode:04o} {p.uid}:{p.gid})" for device, p in unopenable.items()]
    ids = f"uid {user.uid} and gid {user.gid}" + (" on the host" if user.uid_map is not None else "")
    message = f"{owner} runs with {ids}, which may not open {first_of(listed, _MAX_NAMED)}"
    hint = _permission_hint(container, user, list(unopenable.values()), has_switched=has_switched)
    return Code.NODE_PERMISSIONS(message, hint)


def _permission_hint(
    container: Container, user: User, unopenable: Sequence[Permissions], *, has_switched: bool
) -> str:
    """The hint for unreadable nodes. It names the groups that give access, if the container can join them."""
    member = user._replace(groups=user.groups | {file.gid for file in unopenable})
    groups = {permissions.inside(user.gid_map, file.gid) for file in unopenable}
    if None in groups or not all(permissions.allows(file, member, R_OK | W_OK) for file in unopenable):
        return Code.NODE_PERMISSIONS.hint
    numbers = sorted(map(str, groups))
    if has_switched:
        return (
            f"Add that user to a group with the id {' and '.join(numbers)} in the container's /etc/group, "
            "and restart the process. Programs such as su and gosu drop the groups that the runtime adds."
        )
    if container.pod:
        return (
            f"Add {' and '.join(numbers)} to the pod's securityContext.supplementalGroups, and recreate the "
            "pod."
        )
    if container.runtime in ("docker", "podman"):
        return f"Recreate the container with `--group-add {' --group-add '.join(numbers)}`."
    return f"Recreate the container with {' and '.join(numbers)} among its user's groups."


def _variables(subject: InspectedContainer, members: Members) -> list[Finding]:
    entitlement = subject.entitlement
    own = set(
        map(_node, (*entitlement.devices, *entitlement.unproven, *entitlement.released, *subject.excess))
    )
    owners = {subject.container.spec.cuda_devices: "the container"}
    for member in members.listed:
        owners.setdefault(member.cuda_devices, member.label)
    found = (
        hidden_gpus(owner, value, own, subject.inventory)
        for value, owner in owners.items()
        if value is not None
    )
    return list(filter(None, found))[:_MAX_NAMED]


def _mismatch(subject: InspectedContainer, library: Library, driver: str) -> Iterator[Finding]:
    path = library.path if len(library.path) <= _LONGEST_PATH else f"...{library.path[-_LONGEST_PATH:]}"
    match = _VERSION.search(library.path)
    if not match:
        # Under the name without ".1", a stub serves only the linker.
        if "/stubs/" in library.path and library.name.endswith(".1"):
            message = f"the container's {library.name} is {path}, a stub library that cannot use the driver"
            hint = (
                "Remove the stubs from LD_LIBRARY_PATH and from the image's symlinks, and recreate the "
                "container."
            )
            yield Code.DRIVER_MISMATCH(message, hint)
        return
    if _numbers(match[1]) == _numbers(driver):
        return
    message = f"the container's {library.name} is {path}, but the loaded driver is {driver}"
    hint = (
        "If the image includes that library, remove it from the image or from LD_LIBRARY_PATH, because the "
        "toolkit mounts the driver's own copy. Then recreate the container."
    )
    if library.is_compat and library.name.startswith("libcuda") and _numbers(match[1]) > _numbers(driver):
        # Forward compatibility allows a newer libcuda, except on GeForce GPUs.
        own = {device.minor for device in subject.entitlement.devices if device.driver == Driver.GPU}
        if not any("GeForce" in gpu.model for gpu in subject.inventory.gpus if gpu.minor in own):
            return
        hint = (
            "GeForce GPUs lack forward compatibility. Upgrade the driver, or use an image with an older CUDA."
        )
    yield Code.DRIVER_MISMATCH(message, hint)


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _paths(devices: Sequence[Device]) -> str:
    return first_of([device.path for device in devices], _MAX_NAMED)


async def look_inside(host: Host, states: Iterable[ContainerState], pid: int | None) -> list[Finding]:
    paths, inventory = host.config.paths, host.inventory
    version, has_uvm = nodefacts.driver_version(paths), nodefacts.has_uvm(paths, inventory)
    subjects: list[InspectedContainer] = []
    # The parts are separate calls, so that a library on a hung volume does not hide a fault in the others.
    calls: dict[tuple[int, str], Callable[[], NodeView | Libraries | Members]] = {}
    for state in states:
        container, init = state.container, state.description and state.description.init
        if container and init and any(device.driver == Driver.GPU for device in state.entitlement.devices):
            subject = InspectedContainer(
                container, state.entitlement, inventory, version, has_uvm, state.excess, pid
            )
            index = len(subjects)
            subjects.append(subject)
            calls[index, _NODES] = partial(read_nodes, paths.proc, init, list(subject.places.values()))
            calls[index, _LIBRARIES] = partial(read_libraries, paths.proc, init, container.spec.library_path)
            calls[index, _PROCESSES] = partial(
                read_members, paths.proc, host.hierarchies, state.cgroup.path, init, pid
            )
    results = await run_calls(calls, host.config.source_timeout)
    members = (each for result in results.values() if isinstance(result, Members) for each in result.listed)
    values = [*(each.cuda_devices for each in members), *(s.container.spec.cuda_devices for s in subjects)]
    if any(value and "MIG-" in value for value in values):  # only NVML knows their UUIDs
        with suppress(UnreadableError):
            facts = await nvml.query(nvml.library(paths), host.config.source_timeout)
            subjects = [each._replace(inventory=replace(inventory, nvml=facts)) for each in subjects]
    return [
        finding._replace(
            message=f"{subject.container.label}: {finding.message}", container=subject.container.id
        )
        for index, subject in enumerate(subjects)
        for finding in _of_results(subject, [results[index, part] for part in _PARTS])
    ]


def _of_results(subject: InspectedContainer, results: Sequence[object]) -> Iterator[Finding]:
    if any(isinstance(result, GoneError) for result in results):
        return
    for part, result in zip(_PARTS, results, strict=True):
        if isinstance(result, Exception):
            hint = (
                "A process in the container, or a file system that is mounted there, does not respond. Check "
                "the container's mounts, or raise source_timeout."
            )
            message = f"cannot inspect the container's {part}: {reason(result)}"
            yield Code.NOT_INSPECTED(message, hint if isinstance(result, TimeoutError) else "")
    view, libraries, members = results
    yield from _faults(
        subject,
        view if isinstance(view, NodeView) else None,
        libraries if isinstance(libraries, Libraries) else None,
        members if isinstance(members, Members) else Members(),
    )
