"""Decides the devices of a Slurm job or a system container.

Its manager (Slurm, LXC or systemd-nspawn) writes the device rules itself, and no hook adds to them. Those
rules therefore say what the workload should have. If the manager removes a GPU, that is intended, so we never
grant one.
"""

from collections.abc import Set

from reconciler.core import nodes
from reconciler.core.container import Manager
from reconciler.core.findings import Code, Finding
from reconciler.core.nodes import DeviceNode
from reconciler.entitlement import diagnosis
from reconciler.entitlement.model import Declared, Entitlement, Evidence

# CUDA needs these as well as a GPU. They are the only devices that we may add, and only under LXC.
CONTROL_NODES = frozenset((nodes.CONTROL, nodes.UVM, nodes.UVM_TOOLS))

_TITLES = {Manager.SLURM: "Slurm", Manager.LXC: "LXC", Manager.NSPAWN: "its systemd unit"}
_NSPAWN_HINT = (
    "If the container should have these devices, add a DeviceAllow= line for each to its unit. Otherwise "
    "exclude it."
)
_DENY_LIST_HINT = (
    "A devices.deny line names these devices, and the reconciler never lifts one. Remove the line, or the "
    "mounts."
)
_LXC_HINT = (
    "The major of nvidia-uvm can change at each boot. Compare the container's devices.allow lines with "
    "/proc/devices and correct them, or set repair_lxc = true to allow the current major."
)


def decide(manager: Manager, evidence: Evidence, *, may_add: bool) -> Entitlement:
    """`may_add` says that the operator lets us add the control nodes."""
    inventory, injection = evidence.inventory, evidence.container.injection
    if not (declared := evidence.declared):
        return Entitlement()
    title = _TITLES[manager]
    # Only root on the host can mount from the host's /dev. Incus mounts nodes of its own.
    from_host = {node for node in injection.other_nodes if inventory.device(node)}
    gpus = _gpus(manager, declared, from_host | injection.foreign_mounts)
    denied = from_host - declared.nodes
    denied_gpus = {node for node in nodes.gpus_among(denied) if inventory.by_minor(node.minor)}
    denied_controls = denied & CONTROL_NODES if gpus else frozenset[DeviceNode]()

    allowed = gpus | (declared.nodes & CONTROL_NODES) if gpus else set()
    devices = dict.fromkeys(inventory.devices(allowed), f"allowed by {title}")
    notes, doubts = list[Finding](), list[Finding]()
    if manager == Manager.NSPAWN:
        # A reload drops any rule that the unit does not list, so this denial may be unintended.
        if denied_gpus or denied_controls:
            doubts.append(_not_allowed(denied_gpus | denied_controls, title, _NSPAWN_HINT))
    else:
        if denied_gpus:
            notes.append(_not_allowed(denied_gpus, title))
        if denied_controls and declared.any_device:
            doubts.append(_not_allowed(denied_controls, title, _DENY_LIST_HINT))
        elif may_add:
            devices |= dict.fromkeys(inventory.devices(denied_controls), "mounted, and repair_lxc is on")
        elif denied_controls:
            doubts.append(_not_allowed(denied_controls, title, _LXC_HINT))
    majors = {node: major for node, major in injection.majors if node in from_host}
    if gpus and (stale := diagnosis.stale_nodes(evidence, majors)):
        notes.append(stale)

    if gone := {node for node in nodes.gpus_among(from_host) if not inventory.by_minor(node.minor)}:
        doubts.append(
            Code.GPU_MISSING(f"the driver lists no GPU for the container's {diagnosis.paths_of(gone)}")
        )

    is_listed = bool(gpus or denied_gpus or gone)
    return Entitlement(
        source="manager" if is_listed else "",
        detail=f"the device rules of {title}" if is_listed else "",
        devices=dict(sorted(devices.items())),
        doubt=doubts[-1] if gone and not gpus else None,
        withheld=is_listed and not gpus and not doubts,
        notes=tuple(notes),
        partial_doubts=tuple(doubts),
        is_complete=inventory.loaded and not inventory.unreadable,
    )


def _gpus(manager: Manager, declared: Declared, mounted: Set[DeviceNode]) -> set[DeviceNode]:
    """The workload's GPUs. A wildcard rule allows every GPU, so the mounted nodes narrow it down."""
    allowed = nodes.gpus_among(declared.nodes)
    if not declared.any_gpu or manager == Manager.SLURM:
        return allowed
    if declared.any_device or nodes.gpus_among(mounted):
        return allowed & mounted
    return allowed


def _not_allowed(denied: Set[DeviceNode], title: str, hint: str = "") -> Finding:
    paths = diagnosis.paths_of(denied)
    message = f"the host has mounted {paths} in the container, but the device rules of {title} deny access"
    return Code.NODE_NOT_ALLOWED(message, hint)
