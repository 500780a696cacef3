"""Why a container lacks what it asked for, and why we doubt what it has."""

from collections.abc import Iterable, Iterator, Set

from reconciler.core import nodes, requests
from reconciler.core import spec as specs
from reconciler.core.allotment import Allotment
from reconciler.core.evidence import Evidence
from reconciler.core.findings import Code, Finding
from reconciler.core.model import Container, Node
from reconciler.core.traces import Given

_HARDENING = "accept-nvidia-visible-devices-envvar-when-unprivileged = false"
_HOOK_DECLINED = "Check NVIDIA_VISIBLE_DEVICES and the toolkit's config, then recreate the container."
_MOST_NAMED = 8


def notes(evidence: Evidence, given: Given, allotted: Allotment) -> Iterator[Finding]:
    if finding := _never_given(evidence, given, allotted):
        yield finding
    inventory = evidence.inventory
    carried = {**specs.stale_nodes(evidence.container.spec, inventory), **given.nodes}
    stale = [
        f"{device.path} ({major}, now {device.major})"
        for node, major in sorted(carried.items())
        if (device := inventory.device(node)) and device.major != major
    ]
    if stale:
        yield Code.STALE_CONTAINER_NODE(f"its nodes carry a stale major: {', '.join(stale[:4])}")


def _never_given(evidence: Evidence, given: Given, allotted: Allotment) -> Finding | None:
    container = evidence.container
    possible = {*given.nodes, *given.unproven}
    if withheld := nodes.gpus_among(given.withheld) or (given.withheld if not possible else None):
        return Code.NO_CGROUPS(
            f"the hook mounted {_paths(withheld)} but granted no access, as it does under no-cgroups"
        )
    if nodes.gpus_among(possible):
        lacking = set() if nodes.ALL_CAPS in possible else allotted.nodes - possible
        if lacking:
            return Code.ALLOCATION_NOT_GIVEN(f"it was allocated {_paths(lacking)}, which it was never given")
        return None
    is_promised = bool(allotted or container.requests)
    if requests.is_refused(container) and not possible:
        finding = Code.TOOLKIT_REFUSED(f"the toolkit refused it GPUs, because its config has {_HARDENING}")
        # Every CUDA image asks, and keeping those out is what the setting is for.
        return finding if is_promised else finding._replace(severity="info")
    if is_promised:
        asker = "the kubelet allocated it" if allotted else "it asked Docker for"
        hint = _HOOK_DECLINED if container.spec.hook else ""
        return Code.HOOK_NEVER_RAN(f"{asker} GPUs, but none was put in the container", hint)
    if container.spec.hook and requests.asked_of_hook(container) and not possible:
        return Code.HOOK_NEVER_RAN("it asked NVIDIA's hook for GPUs, but no device node is mounted")
    return None


def unproven(container: Container, found: Set[Node]) -> Finding:
    injection = container.injection
    if found == {nodes.ALL_CAPS}:
        cause = "the whole directory is mounted, and its filter no longer says which of them it had"
    elif not (injection.nodes or injection.other_nodes):
        cause = "its mounts from the host's /dev are gone, or come from another file system"
    elif injection.forgeable:
        cause = "its filter has no rule for them, and in its user namespace the tenant could make the mounts"
    elif not found & injection.nodes:
        cause = "its filter has no rule for them, and they are not mounted as a hook mounts them"
    elif injection.toolkit.changed:
        cause = "its filter has no rule for them, and the toolkit's config has changed since it started"
    else:
        cause = f"its filter has no rule for them, and we {injection.toolkit.error}"
    hint = Code.UNPROVEN_DEVICES.hint.replace("NAME", container.id[:12])
    return Code.UNPROVEN_DEVICES(f"it may have been given {_paths(found)}, but {cause}", hint)


def _paths(found: Iterable[Node]) -> str:
    paths = [nodes.path_of(node) for node in sorted(found)]
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(paths[:_MOST_NAMED]) + more
