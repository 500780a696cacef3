"""The devices that an OCI spec allows, and those that it asks for.

Devices are identified by number, not by path. A request grants nothing: it only helps to explain a
missing GPU.
"""

from collections.abc import Iterator, Mapping

from reconciler.core import ids, nodes
from reconciler.core.container import Container, Spec, SpecNode
from reconciler.core.devices import ANY, CHAR, DYNAMIC_MAJORS, Device, Driver, Request
from reconciler.core.inventory import Inventory
from reconciler.core.nodes import DeviceNode
from reconciler.entitlement.model import Evidence

_INFINIBAND_MAJOR, _MISC_MAJOR = 231, 10
_FIXED_MISC_MINORS = range(128, 256)  # such as fuse and kvm; rdma_cm's minor is dynamic

# Swarm names each generic resource that it reserved for a task in a variable that starts with this.
SWARM_PREFIX = "DOCKER_RESOURCE_"


def nodes_in(evidence: Evidence) -> dict[DeviceNode, int]:
    """The nodes that the spec allows for read and write, each with the major that the spec gives it."""
    spec, inventory = evidence.container.spec, evidence.inventory
    # After a module reload, a major in the spec may belong to a different driver.
    earlier = (*evidence.first_grants, *(evidence.recorded.given if evidence.recorded else ()))
    recorded = {(each.major, each.minor): each.driver for each in earlier}
    found = {}
    for listed in _listed(spec, inventory):
        driver = recorded.get((listed.major, listed.minor))
        if node := DeviceNode(driver, listed.minor) if driver else _identify(listed, inventory):
            found[node] = listed.major
    return found


def nodes_that_lost_rules(evidence: Evidence) -> dict[DeviceNode, int]:
    """The nodes that the spec still lists but no longer has a rule for, each with its major in the spec."""
    listed = evidence.container.spec.nodes_that_lost_rules
    return {node: each.major for each in listed if (node := _identify(each, evidence.inventory))}


def by_privilege(spec: Spec, in_spec: Mapping[DeviceNode, int]) -> set[DeviceNode]:
    """The nodes that the container has only because a privileged container gets every host device."""
    return {
        n for n, major in in_spec.items() if not spec.allows(Request(CHAR, major, n.minor), by_number=True)
    }


def _listed(spec: Spec, inventory: Inventory) -> Iterator[SpecNode]:
    """Yields the spec's allowed device nodes, and then the devices that have a rule but no node."""
    for listed in spec.nodes:
        # A privileged container also gets leftover nodes that have no driver or GPU behind them.
        is_dead = not inventory.loaded or _is_absent_gpu(listed, inventory)
        if spec.allows(Request(CHAR, listed.major, listed.minor), by_number=is_dead):
            yield listed
    numbers = {(rule.major, rule.minor) for allow, rule in spec.rules if allow and rule.major != ANY}
    if any(minor == ANY for _, minor in numbers) and inventory.loaded:
        known = (*inventory.gpu_devices, *inventory.devices(nodes.COMPANIONS))
        numbers |= {(device.major, device.minor) for device in known}
    for major, minor in sorted(numbers - {(listed.major, listed.minor) for listed in spec.nodes}):
        unlisted = SpecNode("", major, minor)
        # A rule may be for a GPU that this node never had, but an unreadable GPU may have any minor.
        is_dead = _is_absent_gpu(unlisted, inventory) and not inventory.unreadable
        if minor != ANY and not is_dead and spec.allows(Request(CHAR, major, minor), by_number=True):
            yield unlisted


def _is_absent_gpu(listed: SpecNode, inventory: Inventory) -> bool:
    is_gpu = listed.major == inventory.majors[Driver.GPU] and nodes.is_gpu(
        DeviceNode(Driver.GPU, listed.minor)
    )
    return is_gpu and not inventory.by_minor(listed.minor)


def _identify(listed: SpecNode, inventory: Inventory) -> DeviceNode | None:
    """Identifies a node by its numbers, because the user chooses its path."""
    driver = next((driver for driver, major in inventory.majors.items() if major == listed.major), None)
    node = DeviceNode(driver, listed.minor) if driver else None
    return node if node and nodes.exists(node) else None


def named_uvm(evidence: Evidence) -> dict[DeviceNode, int]:
    """The allowed nodes that have only uvm's name. They may be from an earlier load of its module."""
    spec, inventory = evidence.container.spec, evidence.inventory
    return {
        node: listed.major
        for listed in spec.nodes
        if listed.major in DYNAMIC_MAJORS and listed.major != inventory.majors.get(Driver.UVM)
        if (node := nodes.node_at(listed.path)) and node == DeviceNode(Driver.UVM, listed.minor)
        if spec.allows(Request(CHAR, listed.major, listed.minor), by_number=True)
    }


def stale_nodes(spec: Spec, inventory: Inventory) -> dict[DeviceNode, int]:
    """The nodes that have an NVIDIA name, but a major that no NVIDIA driver has. Used only for findings."""
    return {
        node: listed.major
        for listed in spec.nodes
        if listed.major in DYNAMIC_MAJORS and listed.major not in inventory.majors.values()
        if (node := nodes.node_at(listed.path)) and node.minor == listed.minor
    }


def tegra(spec: Spec, inventory: Inventory) -> list[Device]:
    """Tegra's devices have no recognizable numbers, so they are identified by path."""
    return [
        Device(Driver.TEGRA, listed.major, listed.minor, listed.path)
        for listed in spec.nodes
        if nodes.is_tegra(listed.path) and listed.major not in inventory.majors.values()
        if spec.allows(Request(CHAR, listed.major, listed.minor))
    ]


def infiniband(spec: Spec, inventory: Inventory) -> list[Device]:
    majors = {r.major for r in inventory.registered if r.kind == CHAR and r.name.startswith("infiniband")}

    def counts(listed: SpecNode) -> bool:
        if listed.major == _MISC_MAJOR:
            return listed.path == "/dev/infiniband/rdma_cm" and listed.minor not in _FIXED_MISC_MINORS
        return listed.major == _INFINIBAND_MAJOR or listed.major in majors

    return [
        Device(Driver.INFINIBAND, major, minor, path or f"/dev/char/{major}:{minor}")
        for path, major, minor in filter(counts, _listed(spec, inventory))
    ]


def asked_of_hook(container: Container) -> tuple[str, ...]:
    """The ids that the hook would honour today."""
    spec, toolkit = container.spec, container.injection.toolkit
    if toolkit.accepts_mounts and spec.listed_by_mount:
        return spec.listed_by_mount
    return _in_variable(spec) if toolkit.accepts_unprivileged_env or spec.sys_admin else ()


def is_request_refused(container: Container) -> bool:
    """Whether the container asks only through NVIDIA_VISIBLE_DEVICES, which the toolkit is set to ignore."""
    return bool(container.spec.hook and _in_variable(container.spec)) and not asked_of_hook(container)


def has_swarm_reservation(spec: Spec) -> bool:
    """The operator chooses the resource's name, so only the ids show that it is a GPU."""
    reserved = (ids.split(value) for name, value in spec.env.items() if name.startswith(SWARM_PREFIX))
    return any(ids.is_nvidia(device_id) for listed in reserved for device_id in listed)


def _in_variable(spec: Spec) -> tuple[str, ...]:
    is_old_image = "CUDA_VERSION" in spec.env and "NVIDIA_REQUIRE_CUDA" not in spec.env
    listed = ids.split(spec.env.get("NVIDIA_VISIBLE_DEVICES", ids.ALL if is_old_image else ""))
    return () if ids.VOID in listed else listed
