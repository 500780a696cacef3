"""Everything that we can find wrong, each with its cure. docs/runbook.md explains every code."""

from enum import Enum
from typing import Literal, NamedTuple

Severity = Literal["info", "warning", "error"]


class Finding(NamedTuple):
    code: str
    message: str
    hint: str
    severity: Severity
    container: str | None = None


class Code(Enum):
    """Call a member to make a finding. Its code is its name in lower case, with dashes."""

    # The node
    NO_DRIVER = "info", "Nothing to do on a node without GPUs. On a GPU node, run `modprobe nvidia`."
    NO_KUBELET = "info", "Nothing to do outside Kubernetes. On a Kubernetes node, set paths.checkpoint."
    NO_DOCKER = "info", "Nothing to do without Docker. If it runs here, set paths.docker_socket."
    NO_NVML = (
        "info",
        "Nothing to do while no pod is unknown. Otherwise make this pod privileged, or install the service.",
    )
    STANDBY = "info", "Nothing to do. This daemon takes over when that one stops."
    SOURCE_DOWN = "error", "Restore the source. What was already known is still repaired meanwhile."
    WIDE_GRANT = "warning", 'Use grant = "exact" unless one tenant owns this node.'
    STALE_HOST_NODE = (
        "warning",
        "Remove the node and make it again: for uvm, run `nvidia-modprobe -u -c 0`. Never hard-code a major.",
    )
    GPU_ISOLATED = "info", "Remove it from unhealthyDevices.json once it is healthy."
    UNMATCHED_PATTERN = (
        "info",
        "Nothing to do if it is for something that starts later. Otherwise correct it.",
    )

    # A container's entitlement
    NO_BUNDLE = (
        "error",
        "Add the runtime's bundle directory to paths.bundles, or list the cgroup in `exclude`.",
    )
    UNDESCRIBED = "error", "Restore the source that is named. The container is left untouched until then."
    UNRESOLVED_ID = (
        "error",
        "Compare the id with `nvidia-smi -L`. If the GPU is gone, recreate the container.",
    )
    POD_MISMATCH = "warning", "Its labels are not believed. Find out who started it with another pod's UID."
    NO_CGROUPS = (
        "warning",
        "Recreate it through CDI. `reconciler doctor` says whether this node can do without no-cgroups.",
    )
    HOOK_NEVER_RAN = "warning", "Start it with --gpus, the nvidia runtime or runtime class, or CDI."
    TOOLKIT_REFUSED = (
        "warning",
        "If it should have a GPU, recreate it and ask through CDI or a volume mount, not the variable.",
    )
    ALLOCATION_NOT_GIVEN = (
        "warning",
        "Remove NVIDIA_VISIBLE_DEVICES from the pod's own variables, then recreate the pod.",
    )
    UNPROVEN_DEVICES = (
        "error",
        "If it had them, run `reconciler once NAME --trust-mounts`. If not, recreate the container.",
    )
    GPU_MISSING = (
        "error",
        "Check `nvidia-smi -L` and `dmesg` on the host. If the GPU is gone, recreate the container.",
    )
    RECORD_NOT_KEPT = (
        "warning",
        "Repairs go on, but a restarted daemon may know less. Check that it has CAP_SYS_ADMIN.",
    )
    STALE_CONTAINER_NODE = (
        "warning",
        "Make the node again inside it with mknod. Or recreate it, after correcting any stale CDI spec.",
    )

    # A container's filter
    DRIFT = "warning", "Run `reconciler once`. Then restart any process that fell back to the CPU."
    RESTART_APPLICATION = (
        "info",
        "`reconciler history` names any such process. The container itself needs no restart.",
    )
    UNREADABLE_FILTER = "error", "Run `reconciler doctor`: hardened BPF and SELinux are the usual causes."
    PARENT_DENIES = "error", "Allow the device on that cgroup yourself. It is not the container's to change."
    SHARED_CGROUP = "error", "Give each container a cgroup of its own, or narrow the [[cgroups]] match."
    REPAIR_FAILED = "error", "Run `reconciler explain` on it. Restarting the container also cures it."
    CHECK_FAILED = "error", "It is tried again, and other containers are not affected. Please report this."
    REPAIR_FIGHT = "error", "Find the other writer and stop it, or exclude the container."
    EXCESS_ACCESS = (
        "warning",
        "We take back only our own grants. Check how it got access, and recreate it if it should not have.",
    )
    STALE_GRANT = "warning", "Run `reconciler once`. If the grant stays, recreate the container."
    TOO_MANY_CGROUPS = "error", "Have the container remove the cgroups that it does not use."
    NOT_PREVENTED = "info", "Repair still covers it. `reconciler doctor` names the lasting cure."

    # What `explain` and `doctor` see from the container's side
    MISSING_NODE = "warning", "Something in the container removed or hid it. Recreate the container."
    NODE_PERMISSIONS = (
        "warning",
        "Give the host's nodes mode 0666 (NVreg_DeviceFileMode), and generate any CDI spec again. Then "
        "recreate the container.",
    )
    NOT_INSPECTED = (
        "warning",
        "Repair does not depend on this. Check that we have CAP_SYS_PTRACE, and the security module's log.",
    )

    # Look-alike faults that `doctor` searches for on the node
    MISSING_UVM = "warning", "Run `nvidia-modprobe -u -c 0`, then recreate the containers that need CUDA."
    STALE_CDI_SPEC = "warning", "Run `nvidia-ctk cdi generate --output=FILE`, then recreate the containers."
    DRIVER_MISMATCH = "error", "Reboot, or stop all GPU work and reload the nvidia modules."
    SELINUX = (
        "info",
        "On AVC denials: `setsebool -P container_use_devices on`; allow our domain bpf prog_run.",
    )
    HARDENED_BPF = (
        "error",
        "Set net.core.bpf_jit_harden to 0 or 1 and restart the containers, or move to CDI.",
    )
    OTHER_DEVICES_AT_RISK = (
        "info",
        "No repair would follow. Make each device's /dev/char link, or upgrade runc, and recreate them.",
    )
    CANNOT_REPAIR = "error", "Run `reconciler selftest` as root for the failing step."

    def __init__(self, severity: Severity, hint: str) -> None:
        self.severity = severity
        self.hint = hint

    @property
    def code(self) -> str:
        return self.name.lower().replace("_", "-")

    def __call__(self, message: str, hint: str = "") -> Finding:
        return Finding(self.code, message, hint or self.hint, self.severity)
