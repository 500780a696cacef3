"""Kinds of node on which some of the usual hints cannot work, and what to say there instead."""

from enum import Enum, auto

from reconciler.core.findings import Code, Finding

DXG = "/dev/dxg"


class Platform(Enum):
    USUAL = auto()
    # The node is an unprivileged container. Loading a module, mknod, bpf(2) and a write to devices.allow all
    # need a capability in the first user namespace, so they fail for us and for NVIDIA's hook alike.
    GUEST = auto()
    WSL2 = auto()  # Windows has the driver, and DXG is the only device node
    TEGRA = auto()  # the driver is nvgpu


_PASS_AGAIN = "Then pass the device node to this node again, and recreate the containers that need it."
_RUN_OUTSIDE = "The kernel refuses this in a user namespace. Run the reconciler on this node's host."
_HINTS = {
    Platform.GUEST: {
        Code.NO_DRIVER: "Nothing to do on a node without GPUs. Otherwise load the driver on this node's "
        "host, because a user namespace cannot load it.",
        Code.NO_CGROUPS: "Leave no-cgroups on: this node runs in a user namespace, where the kernel would "
        "refuse the hook's rules and fail the container's start. The node's host decides which devices open.",
        Code.MISSING_UVM: f"Load nvidia-uvm and create its device node on this node's host. {_PASS_AGAIN}",
        Code.STALE_HOST_NODE: f"Make sure that this node's host has the current major. {_PASS_AGAIN}",
        Code.DRIVER_MISMATCH: "Install the libraries of the driver version that this node's host has loaded.",
        Code.CANNOT_REPAIR: _RUN_OUTSIDE,
        Code.UNREADABLE_FILTER: _RUN_OUTSIDE,
        Code.RECORD_NOT_KEPT: _RUN_OUTSIDE,
    },
    Platform.WSL2: {
        Code.NO_DRIVER: f"WSL2 uses the driver of Windows through {DXG}, which the reconciler does not "
        "repair. `reconciler doctor` names each container that may not open it.",
    },
    Platform.TEGRA: {Code.NO_DRIVER: "Nothing to do. A Tegra GPU uses the nvgpu driver instead."},
}


def fit(finding: Finding, platform: Platform) -> Finding:
    """Replaces only a default hint. Any other was already chosen for its case."""
    hints = {code.hint: hint for code, hint in _HINTS.get(platform, {}).items()}
    return finding._replace(hint=hints.get(finding.hint, finding.hint))
