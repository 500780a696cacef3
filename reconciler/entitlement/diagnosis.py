"""Findings that explain why a container lacks GPUs, or why its devices are unproven or held twice."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from reconciler.base.text import first_of
from reconciler.core import ids, nodes
from reconciler.core.container import Allocation, Container, short_id
from reconciler.core.devices import Device, Driver
from reconciler.core.findings import Code, Finding
from reconciler.core.nodes import DeviceNode
from reconciler.core.record import Cause
from reconciler.entitlement import spec as specs
from reconciler.entitlement.allotment import Allotment
from reconciler.entitlement.drift import names
from reconciler.entitlement.hook import Given
from reconciler.entitlement.model import Evidence
from reconciler.entitlement.spec import asked_of_hook, has_swarm_reservation, is_request_refused

DECLINED = "Check NVIDIA_VISIBLE_DEVICES and the toolkit's config, then recreate the container."
_HARDENING = "accept-nvidia-visible-devices-envvar-when-unprivileged = false"
_MAX_NAMED = 8
_RELEASED_BECAUSE = {
    Cause.COMMAND: "an operator ran `reconciler release`",
    Cause.CLOSED: "access was taken away while /dev/nvidiactl stayed open",
    Cause.UNMOUNTED: "the device node was unmounted and access was taken away",
    Cause.PROGRAM: "a device program that is not systemd's denies access on purpose",
}
_DETACH = (
    "Nothing to do if that was meant. Otherwise have the program's owner detach it. If the unit's "
    "DeviceAllow= list is empty, fill it again."
)

_MAX_HOLDERS = 4


def notes(evidence: Evidence, given: Given, allotted: Allotment) -> Iterator[Finding]:
    if finding := _never_given(evidence, given, allotted):
        yield finding
    named = specs.stale_nodes(evidence.container.spec, evidence.inventory)
    carried = {**{node: named[node] for node in named.keys() - given.unproven.keys()}, **given.nodes}
    if finding := stale_nodes(evidence, carried):
        yield finding
    if allotted and (listed := _other_ids(evidence)):
        yield Code.ALLOCATION_CHANGED(
            f"the kubelet now lists {first_of(sorted(listed), _MAX_NAMED)} for the container, which is not "
            "the allocation that it started with"
        )


def _other_ids(evidence: Evidence) -> set[str]:
    """The ids in the checkpoint now, if they are not the recorded ones."""
    first = evidence.recorded.allocations if evidence.recorded else None
    was, now = (
        {i for each in found or () for i in each.device_ids} for found in (first, evidence.allocations)
    )
    return now if was and now != was else set()


def stale_nodes(evidence: Evidence, carried: Mapping[DeviceNode, int]) -> Finding | None:
    """`carried` has the major of each node in the container."""
    inventory = evidence.inventory
    stale = {
        node: f"{device.path} ({major}, now {device.major})"
        for node, major in sorted(carried.items())
        if (device := inventory.device(node)) and device.major != major
        if device.pair not in evidence.container.injection.late_nodes
    }
    if not stale:
        return None
    message = f"the container's device nodes have a stale major number: {', '.join(list(stale.values())[:4])}"
    return Code.STALE_CONTAINER_NODE(message, stale_node_hint(evidence.container, stale.keys()))


def stale_node_hint(container: Container, stale: Set[DeviceNode]) -> str:
    """mknod helps only for nvidia-uvm, whose new major we can grant, and only if it is not a mount."""
    is_mounted = stale & (container.injection.nodes | container.injection.other_nodes)
    if is_mounted or any(node.driver != Driver.UVM for node in stale):
        return (
            "Recreate the container, once `reconciler doctor` finds no stale device node or CDI spec on "
            "the host."
        )
    return Code.STALE_CONTAINER_NODE.hint


def how_to_ask(container: Container) -> str:
    """The hint for a container that asks for GPUs, but was not started through NVIDIA's toolkit."""
    if container.pod:
        return (
            "Give the pod the nvidia runtime class, or have the device plugin use CDI. Then recreate the pod."
        )
    if container.requests:
        return "Check that Docker finds NVIDIA's container toolkit, then recreate the container."
    return {
        "docker": "Start the container with --gpus, with --runtime=nvidia, or through CDI.",
        "podman": "Start the container through CDI, with `--device nvidia.com/gpu=ID`.",
        "containerd": "Start the container with --gpus, or through CDI.",
    }.get(container.runtime, "Start the container with the nvidia runtime, or through CDI.")


def would_be_refused(container: Container) -> bool:
    """Whether the toolkit's config would refuse the container's request, even if the spec has no hook."""
    return is_request_refused(container._replace(spec=replace(container.spec, hook="any")))


def refusal(container: Container, *, is_promised: bool) -> Finding:
    ways = "CDI or a volume mount" if container.injection.toolkit.accepts_mounts else "CDI"
    if not container.pod:
        hint = (
            f"If the container should have a GPU, recreate it and request the GPU through {ways}, not "
            "NVIDIA_VISIBLE_DEVICES or --gpus."
        )
    elif is_promised:
        hint = f"Have the device plugin pass GPUs through {ways} (deviceListStrategy), then recreate the pod."
    else:
        hint = (
            "If the container should have a GPU, request one in the container's resources, and recreate "
            "the pod."
        )
    message = f"NVIDIA's container toolkit refused the request for GPUs, because its config has {_HARDENING}"
    finding = Code.TOOLKIT_REFUSED(message, hint)
    # Every CUDA image asks for GPUs, and the setting exists to refuse those requests.
    return finding if is_promised else finding._replace(severity="info")


def _no_cgroups_hint(container: Container) -> str:
    toolkit = container.injection.toolkit
    if "--no-cgroups" in container.spec.hook_options:
        return (
            "The container engine runs NVIDIA's hook with --no-cgroups. Recreate the container with CDI, "
            "or with --device."
        )
    if not (toolkit.no_cgroups or toolkit.error):
        return "The toolkit's config does not set no-cgroups now, so recreate the container."
    return Code.NO_CGROUPS.hint


def _not_given_hint(container: Container) -> str:
    """A pod's own NVIDIA_VISIBLE_DEVICES matters only if the device plugin also uses that variable."""
    spec = container.spec
    is_by_mount = container.injection.toolkit.accepts_mounts and spec.listed_by_mount
    if "NVIDIA_VISIBLE_DEVICES" in spec.env and not is_by_mount:
        if ids.VOID not in ids.split(spec.env["NVIDIA_VISIBLE_DEVICES"]):
            return Code.ALLOCATION_NOT_GIVEN.hint
        return (
            "If the pod sets NVIDIA_VISIBLE_DEVICES itself, remove that. Otherwise check the device plugin's "
            "CDI spec. Then recreate the pod."
        )
    return "The pod's GPU allocation may have changed since the pod started. Recreate the pod."


def _never_given(evidence: Evidence, given: Given, allotted: Allotment) -> Finding | None:
    container = evidence.container
    possible = {*given.nodes, *given.unproven}
    if withheld := nodes.gpus_among(given.withheld) or (given.withheld if not possible else None):
        return Code.NO_CGROUPS(
            f"NVIDIA's hook mounted {paths_of(withheld)} but granted no access, as the hook does when "
            "no-cgroups is set",
            _no_cgroups_hint(container),
        )
    if nodes.gpus_among(possible):
        lacking = set() if nodes.ALL_CAPS in possible else allotted.nodes - possible
        if lacking:
            message = f"the kubelet allocated {paths_of(lacking)}, which the container was never given"
            return Code.ALLOCATION_NOT_GIVEN(message, _not_given_hint(container))
        return None
    is_promised = bool(allotted or container.requests)
    if is_request_refused(container) and not possible:
        return refusal(container, is_promised=is_promised)
    if is_promised:
        asker = "the kubelet allocated" if allotted else "Docker was asked for"
        hint = DECLINED if container.spec.hook else how_to_ask(container)
        return Code.HOOK_NEVER_RAN(f"{asker} GPUs, but none was put in the container", hint)
    if has_swarm_reservation(container.spec) and not possible:
        return Code.HOOK_NEVER_RAN(
            "Swarm reserved a GPU for the container, but none was put in it",
            "Make nvidia Docker's default runtime, and set swarm-resource in the toolkit's config to "
            "DOCKER_RESOURCE_ followed by the resource's name. Then run `docker service update --force`.",
        )
    if container.spec.hook and asked_of_hook(container) and not possible:
        can_use_flag = container.runtime in ("docker", "containerd") and not container.pod
        hint = DECLINED.removesuffix(".") + ", or ask with --gpus." if can_use_flag else DECLINED
        return Code.HOOK_NEVER_RAN(
            "the container asked NVIDIA's hook for GPUs, but no device node is mounted", hint
        )
    return None


def unproven(evidence: Evidence, found: Mapping[DeviceNode, int]) -> Iterator[Finding]:
    container, uvm = evidence.container, evidence.inventory.majors.get(Driver.UVM)
    old_uvm = {node: major for node, major in found.items() if node.driver == Driver.UVM and major != uvm}
    if stale := stale_nodes(evidence, old_uvm):
        command = f"`reconciler once {short_id(container.id)} --trust-mounts`"
        yield stale._replace(hint=f"{stale.hint} The new major is granted only after {command}.")
    if others := found.keys() - old_uvm.keys():
        yield _lacks_proof(container, others)


def _lacks_proof(container: Container, found: Set[DeviceNode]) -> Finding:
    injection = container.injection
    if found == {nodes.ALL_CAPS}:
        cause = (
            "the whole directory is mounted, and the device rules no longer show which of those devices "
            "were allowed"
        )
    elif container.spec.nodes_that_lost_rules:
        cause = "`podman update` removed their rules from both the device filter and the OCI spec"
    elif not (injection.nodes or injection.other_nodes):
        cause = "the mounts from the host's /dev are gone, or come from another file system"
    elif injection.forgeable:
        cause = (
            "no device rule allows them, and the container has a user namespace in which it could have "
            "made the mounts itself"
        )
    elif not found & injection.nodes:
        cause = "no device rule allows them, and they are not mounted the way that NVIDIA's hook mounts them"
    elif injection.toolkit.changed:
        cause = (
            "no device rule allows them, no process has them open, and the toolkit's config has changed "
            "since the container started"
        )
    else:
        error = injection.toolkit.error
        cause = f"no device rule allows them, no process has them open, and the reconciler {error}"
    hint = Code.UNPROVEN_DEVICES.hint.replace("NAME", short_id(container.id))
    hint += (
        "" if injection.forgeable else " `reconciler once --all --trust-mounts` covers all such containers."
    )
    return Code.UNPROVEN_DEVICES(f"the container may have been given {paths_of(found)}, but {cause}", hint)


def released(evidence: Evidence, devices: Iterable[Device]) -> list[Finding]:
    container, inventory, causes = evidence.container, evidence.inventory, evidence.access.released
    by_cause: dict[Cause, list[Device]] = {}
    for device in devices:
        by_cause.setdefault(causes[device.pair], []).append(device)

    def undo(found: list[Device]) -> str:
        named = {DeviceNode(device.driver, device.minor) for device in found}
        minors = {node.minor for node in nodes.gpus_among(named)}
        if any(node.driver == Driver.CAPS for node in named):  # an instance is named by its GPU
            minors |= {gpu.minor for gpu in inventory.gpus if named & inventory.capabilities_of([gpu.minor])}
        gpus = [f"nvidia{minor}" for minor in sorted(minors)]
        return Code.RELEASED.hint.replace("NAME", " ".join([short_id(container.id), *gpus]))

    return [
        Code.RELEASED(
            f"the reconciler no longer keeps {names(found)}, because {_RELEASED_BECAUSE[cause]}",
            _DETACH if cause == Cause.PROGRAM else undo(found),
        )
        for cause, found in sorted(by_cause.items())
    ]


def paths_of(found: Iterable[DeviceNode]) -> str:
    return first_of([nodes.path_of(node) for node in sorted(found)], _MAX_NAMED)


class Holder(NamedTuple):
    """A container in a pod that is expected to have a GPU."""

    container: Container
    allocations: Sequence[Allocation]
    given_up: Set[str]  # the UUIDs of its GPUs that are released and closed

    @property
    def device_ids(self) -> set[str]:
        """If its entry was lost before we saw it, the UUIDs that it was started with stand in for it."""
        if not self.allocations:
            return set(filter(ids.is_uuid, asked_of_hook(self.container)))
        return {device_id for allocation in self.allocations for device_id in allocation.device_ids}


def shared_gpus(holders: Iterable[Holder], exclusive_ids: Set[str]) -> Iterator[Finding]:
    by_id: dict[str, list[Holder]] = {}
    for holder in holders:
        for device_id in (holder.device_ids & exclusive_ids) - {ids.TEGRA, *holder.given_up}:
            by_id.setdefault(device_id, []).append(holder)
    for device_id, sharers in sorted(by_id.items()):
        if not any(each.allocations for each in sharers):
            continue
        name = device_id[:3].upper() + device_id[3:] if ids.is_uuid(device_id) else f"GPU {device_id}"
        labels = sorted((each.container.label, _uid(each.container)) for each in sharers)
        for own, own_uid in ((each.container, _uid(each.container)) for each in sharers):
            # The containers of one pod may share: an init container passes its GPU on.
            if others := [label for label, uid in labels if uid != own_uid]:
                message = f"{own.label}: {name} is also held by {first_of(others, _MAX_HOLDERS)}"
                yield Code.GPU_SHARED(message)._replace(container=own.id)


def _uid(container: Container) -> str:
    return container.pod.uid if container.pod else ""
