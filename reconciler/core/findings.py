"""Every finding code, with its severity and default hint. docs/runbook.md explains each one."""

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
    NO_DRIVER = (
        "info",
        "Nothing to do on a node without GPUs. On a GPU node, run `modprobe nvidia`, or check the driver's "
        "pod if one installs it.",
    )
    NO_KUBELET = "info", "Nothing to do outside Kubernetes. On a Kubernetes node, set paths.checkpoint."
    NO_DOCKER = "info", "Nothing to do without Docker. If Docker runs on this node, set paths.docker_socket."
    NO_NVML = (
        "info",
        "Nothing to do unless a pod's state is unknown. If one is, make the reconciler's pod privileged, "
        "or install the service on the host.",
    )
    STANDBY = "info", "Nothing to do. This daemon takes over when the other daemon stops."
    SOURCE_DOWN = (
        "error",
        "Fix the data source that is down. Until then, containers whose devices are already known are "
        "still repaired.",
    )
    WIDE_GRANT = "warning", 'Use grant = "exact" unless one tenant owns this node.'
    STALE_HOST_NODE = (
        "warning",
        "Remove the device node and create it again. For nvidia-uvm, run `nvidia-modprobe -u -c 0`. Never "
        "hard-code the major number.",
    )
    GPU_ISOLATED = "info", "Remove the GPU from unhealthyDevices.json once the GPU is healthy."
    UNMATCHED_PATTERN = (
        "info",
        "Nothing to do if the pattern is for a workload that starts later. Otherwise correct the pattern.",
    )

    # Which devices a container should have
    NO_BUNDLE = (
        "error",
        "Add the runtime's bundle directory to paths.bundles, or list the cgroup in `exclude`.",
    )
    UNDESCRIBED = (
        "error",
        "Fix the file or data source that could not be read. The container is not repaired until then.",
    )
    UNRESOLVED_ID = (
        "error",
        "Compare the GPU id with `nvidia-smi -L`. If the GPU is gone, recreate the container.",
    )
    POD_MISMATCH = (
        "warning",
        "The container's pod labels are ignored. Find out who started the container with another pod's UID.",
    )
    NO_CGROUPS = (
        "warning",
        "Recreate the container with CDI. `reconciler doctor` says whether no-cgroups can be turned off on "
        "this node.",
    )
    HOOK_NEVER_RAN = (
        "warning",
        "Start the container with --gpus, the nvidia runtime or runtime class, or CDI.",
    )
    TOOLKIT_REFUSED = (
        "warning",
        "If the container should have a GPU, recreate it and request the GPU through CDI or a volume "
        "mount, not NVIDIA_VISIBLE_DEVICES.",
    )
    ALLOCATION_NOT_GIVEN = (
        "warning",
        "Remove NVIDIA_VISIBLE_DEVICES from the pod's own environment variables, then recreate the pod.",
    )
    ALLOCATION_CHANGED = (
        "warning",
        "The container keeps the GPUs that it started with, but the kubelet may give them to another pod. "
        "Recreate the pod.",
    )
    NOT_ALLOCATED = (
        "warning",
        "If the container should have the GPU, request it in the pod's resources and recreate the pod.",
    )
    GPU_SHARED = (
        "error",
        "The kubelet may have lost its checkpoint and allocated the GPU again. Recreate one of the pods.",
    )
    UNPROVEN_DEVICES = (
        "error",
        "If you know that the container could use these devices, run "
        "`reconciler once NAME --trust-mounts`. Otherwise recreate the container.",
    )
    RELEASED = (
        "info",
        "Nothing to do if that was meant. Otherwise make sure that no other container has been given the "
        "device, and run `reconciler release NAME --undo`.",
    )
    NODE_NOT_ALLOWED = (
        "warning",
        "If the container should have these devices, allow each in its config. Otherwise remove the mounts.",
    )
    GPU_MISSING = (
        "error",
        "Check `nvidia-smi -L` and `dmesg` on the host. If the GPU is gone, recreate the container.",
    )
    RECORD_NOT_KEPT = (
        "warning",
        "Repairs continue, but a restarted daemon may not know which devices the container had. Correct the "
        "cause if you can, and otherwise restart the daemon only while the containers have their devices.",
    )
    STALE_CONTAINER_NODE = (
        "warning",
        "Create the device node again inside the container with mknod. Or correct any stale CDI spec, and "
        "recreate the container.",
    )

    # A container's filter
    DRIFT = "warning", "Run `reconciler once`. Then restart any process that fell back to the CPU."
    RESTART_APPLICATION = (
        "info",
        "`reconciler history` lists the processes to restart. The container itself needs no restart.",
    )
    NOT_RESTARTED = (
        "warning",
        "Repairs continue. Restart any process that `restart-application` names yourself.",
    )
    UNREADABLE_FILTER = "error", "Run `reconciler doctor`: hardened BPF and SELinux are the usual causes."
    PARENT_DENIES = (
        "error",
        "Allow the device on the parent cgroup yourself. The reconciler changes only the container's own "
        "cgroups.",
    )
    SHARED_CGROUP = "error", "Give each container a cgroup of its own, or narrow the [[cgroups]] match."
    REPAIR_FAILED = (
        "error",
        "Run `reconciler explain` with the container's name for details. Restarting the container also "
        "restores access.",
    )
    CHECK_FAILED = (
        "error",
        "The check is retried, and other containers are not affected. Please report this as a bug.",
    )
    REPAIR_FIGHT = (
        "error",
        "Find and stop the program that rewrites the container's device rules, or list the container in "
        "`exclude`.",
    )
    EXCESS_ACCESS = (
        "warning",
        "The reconciler removes only the access that it granted. Find out how the container got this "
        "access, and recreate the container if it should not have it.",
    )
    STALE_GRANT = "warning", "Run `reconciler once`. If the rule is still there, recreate the container."
    UNKNOWN_CHILD = (
        "error",
        "If the child cgroup should have these devices, write their rules to its devices.allow. Otherwise "
        "remove the child cgroup, or restart the container.",
    )
    CHILD_DENIES = (
        "error",
        "The reconciler does not change programs that were attached inside a container. Restart the job in "
        "that child cgroup, or run the reconciler inside the container too.",
    )
    TOO_MANY_CGROUPS = "error", "Remove the unused child cgroups inside the container."
    NOT_PREVENTED = (
        "info",
        "A loss of GPU access will still be repaired. `reconciler doctor` suggests a permanent fix.",
    )

    # What `explain` and `doctor` find inside a container
    MISSING_NODE = (
        "warning",
        "Something in the container removed or hid the device node. Recreate the container.",
    )
    NODE_PERMISSIONS = (
        "warning",
        "Give the host's device nodes mode 0666 (NVreg_DeviceFileMode), and regenerate any CDI spec. Then "
        "recreate the container.",
    )
    CUDA_VISIBLE_DEVICES = (
        "warning",
        "Unless that is meant, remove the variable or correct it. Its indices count the container's own GPUs "
        "from 0, not the host's.",
    )
    DEVICE_LOST = (
        "warning",
        "The reconciler grants only GPUs' devices, so restart the container. `reconciler doctor` says "
        "whether the next reload would take the device again.",
    )
    NOT_INSPECTED = (
        "warning",
        "Repairs do not depend on this check. Make sure that the reconciler has CAP_SYS_PTRACE, and look "
        "for SELinux or AppArmor denials.",
    )

    # Look-alike faults that `doctor` searches for on the node
    MISSING_UVM = "warning", "Run `nvidia-modprobe -u -c 0`, then recreate the containers that need CUDA."
    STALE_CDI_SPEC = "warning", "Run `nvidia-ctk cdi generate --output=FILE`, then recreate the containers."
    DRIVER_MISMATCH = "error", "Reboot, or stop all GPU work and reload the nvidia modules."
    FABRIC_MANAGER = (
        "error",
        "Start nvidia-fabricmanager, in the same version as the driver, on the host that has the NVSwitches "
        "or in the driver's pod. Its log says why it failed. Then restart the applications.",
    )
    SELINUX = (
        "info",
        "If the audit log shows AVC denials, run `setsebool -P container_use_devices on`, and allow "
        "`bpf prog_run` for the reconciler's SELinux domain.",
    )
    HARDENED_BPF = (
        "error",
        "Set net.core.bpf_jit_harden to 0 or 1 and restart the containers, or move to CDI.",
    )
    OTHER_DEVICES_AT_RISK = (
        "info",
        "Create each device's /dev/char link, or upgrade runc, and then recreate the containers.",
    )
    CANNOT_REPAIR = "error", "Run `reconciler selftest` as root to see which step fails."

    # What keeps a node from moving to CDI, beside STALE_CDI_SPEC
    CDI_UNSUPPORTED = "warning", "Upgrade the container runtime."
    CDI_DISABLED = "warning", "Turn CDI on in the container runtime's config, and restart it."
    NO_CDI_SPEC = "warning", "Run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`."
    NO_CHAR_LINKS = "warning", "Run `nvidia-ctk system create-dev-char-symlinks --create-all` at each boot."

    def __init__(self, severity: Severity, hint: str) -> None:
        self.severity = severity
        self.hint = hint

    @property
    def code(self) -> str:
        return self.name.lower().replace("_", "-")

    def __call__(self, message: str, hint: str = "") -> Finding:
        return Finding(self.code, message, hint or self.hint, self.severity)
