"""Fits hints to this node, and works out the permanent fix that would make the reconciler needless.

`once` and the daemon do not collect the facts that this needs.
"""

from collections.abc import Iterable
from contextlib import suppress

from reconciler.base.cached import cached
from reconciler.base.errors import UnreadableError
from reconciler.core import platforms
from reconciler.core.container import Container
from reconciler.core.findings import Code, Finding
from reconciler.core.platforms import Platform
from reconciler.doctor import cdi, nodefacts
from reconciler.doctor.readiness import CONFIGURED, KUBELET, gpu_containers, starter, starters_on
from reconciler.entitlement import diagnosis
from reconciler.output.snapshot import Snapshot
from reconciler.reconcile.state import ContainerState
from reconciler.sources import runtimes
from reconciler.sources.host import Host
from reconciler.sources.toolkit import read_toolkit

_TURN_OFF = "Set no-cgroups = false in the toolkit's config, then recreate the GPU containers."
_LEAVE_ON = (
    "Leave no-cgroups on, because a rootless engine on this node needs it. For containers that root "
    "starts, pass the GPUs through CDI, or name each device node with --device."
)
_RESTART_DRIVER = (
    "The driver runs in a container on this node. Stop the GPU workloads, restart the driver's pod, and then "
    "recreate them."
)
_NEED_HOSTS_DRIVER = {code.hint for code in (Code.MISSING_UVM, Code.STALE_HOST_NODE, Code.DRIVER_MISMATCH)}


def fitted(host: Host, snapshot: Snapshot) -> Snapshot:
    """The snapshot, with each finding's hint fitted to this node."""
    return snapshot._replace(
        diagnosis=tuple(map(_Advisor(host, snapshot.containers).fit, snapshot.findings()))
    )


class _Advisor:
    def __init__(self, host: Host, states: Iterable[ContainerState]) -> None:
        self._host = host
        self._states = {state.container.id: state for state in states if state.container}

    @cached
    def _is_rootless(self) -> bool:
        return nodefacts.has_rootless_engine(self._host)

    def fit(self, finding: Finding) -> Finding:
        finding = platforms.fit(finding, self._host.platform)
        state = self._states.get(finding.container or "")
        container = state.container if state else None
        if state and container and finding.code == Code.HOOK_NEVER_RAN.code and not container.spec.hook:
            return self._explain_missing_hook(finding, state, container)
        return finding._replace(hint=self._hint(finding, container) or finding.hint)

    def _hint(self, finding: Finding, container: Container | None) -> str:
        is_configured = bool(container and container.runtime == "config")
        if finding.hint in _NEED_HOSTS_DRIVER and nodefacts.has_driver_container(self._host.config.paths):
            return _RESTART_DRIVER
        match finding.code:
            case Code.NO_CGROUPS.code if finding.hint == Code.NO_CGROUPS.hint:
                return _LEAVE_ON if self._is_rootless else _TURN_OFF
            case Code.SHARED_CGROUP.code if is_configured:
                return (
                    "Narrow the [[cgroups]] match, so that the matched cgroup is not a slice and holds no "
                    "other containers."
                )
            case Code.SHARED_CGROUP.code if not self._host.config.cgroups:
                return "Give each container a cgroup of its own."
            case Code.UNRESOLVED_ID.code if is_configured:
                return "Compare `gpus` in the [[cgroups]] entry with `nvidia-smi -L`, and correct the entry."
            case Code.GPU_MISSING.code if is_configured:
                return "Check `nvidia-smi -L` and `dmesg` on the host."
            case Code.NOT_PREVENTED.code if is_configured:
                return (
                    "A loss of GPU access will still be repaired. For a permanent fix, have the program "
                    "that manages this cgroup allow the devices."
                )
            case Code.UNREADABLE_FILTER.code if all(each.version == 1 for each in self._host.hierarchies):
                return (
                    "Make sure that the reconciler has CAP_SYS_ADMIN and CAP_MKNOD, and look for SELinux "
                    "or AppArmor denials."
                )
        return ""

    def _explain_missing_hook(self, finding: Finding, state: ContainerState, container: Container) -> Finding:
        """Explains why a container has no hook in its OCI spec.

        In CDI mode NVIDIA's runtime adds no hook, so the spec does not show that it refused a request.
        """
        runtime = state.description.runtime_binary if state.description else ""
        is_nvidias = "nvidia" in runtime
        with suppress(UnreadableError):
            toolkit = read_toolkit(self._host.config.paths, runtime if runtime.startswith("/") else "")
            container = container._replace(injection=container.injection._replace(toolkit=toolkit))
        if is_nvidias and diagnosis.would_be_refused(container):
            refusal = diagnosis.refusal(
                container, is_promised=bool(state.entitlement.source or container.requests)
            )
            return refusal._replace(message=f"{container.label}: {refusal.message}", container=container.id)
        if is_nvidias:
            return finding._replace(hint=diagnosis.DECLINED)
        if diagnosis.would_be_refused(container) and not container.pod:
            return finding._replace(hint=diagnosis.refusal(container, is_promised=False).hint)
        return finding


def permanent_fix(
    host: Host, states: tuple[ContainerState, ...], runc: str, blockers: Iterable[Finding]
) -> str:
    """`blockers` are what keeps the node from moving to CDI."""
    if host.platform == Platform.GUEST:
        return "none needed: nothing in a user namespace can rewrite device rules"
    if not host.inventory.loaded and host.platform != Platform.WSL2:
        return "none needed without a GPU driver"
    has_plugin_spec = cdi.DEVICE_PLUGIN in map(cdi.kind_of, cdi.cdi_specs(host.config.paths.cdi).values())
    holders = gpu_containers(states)
    if holders and all(state.cgroup.manager for state, _ in holders):
        return "none needed: Slurm, LXC and systemd-nspawn declare their workloads' devices themselves"
    holders = [(state, container) for state, container in holders if not state.cgroup.manager]
    if holders:
        starters = {starter(c) for state, c in holders if not _has_all_in_spec(state, c)}
    else:
        starters = set(starters_on(host, ())) or {CONFIGURED if host.config.cgroups else "containerd"}
        starters -= {KUBELET} if has_plugin_spec else set()

    # Missing links lose even the devices that are in the OCI spec.
    steps = [
        each.hint for each in blockers if starters - {CONFIGURED} or each.code == Code.NO_CHAR_LINKS.code
    ]
    if runtimes.runc_rewrites_on_update(runc) and not (holders and starters == {CONFIGURED}):
        steps.append("upgrade runc, because this version rewrites the device rules on every update")
    if starters - {KUBELET, CONFIGURED}:
        steps.append("start containers through CDI, with `--device nvidia.com/gpu=ID`")
    if KUBELET in starters and has_plugin_spec:
        steps.append("the device plugin has a CDI spec already, so recreate the pods that do not use it")
    elif KUBELET in starters:
        steps.append("switch the device plugin to CDI (GPU Operator: cdi.enabled=true)")
    if CONFIGURED in starters:
        steps.append(
            "have the program that manages each [[cgroups]] cgroup allow the GPUs, for example with "
            "DeviceAllow= in a unit"
        )
    if steps:
        clauses = (step[0].lower() + step[1:].removesuffix(".") for step in dict.fromkeys(steps))
        return "; ".join(clauses) + ". This helps only containers that are created afterwards."
    if holders:
        return "none needed: each GPU container has its devices in its OCI spec"
    return "none needed: the device plugin has a CDI spec already"


def _has_all_in_spec(state: ContainerState, container: Container) -> bool:
    return all(container.spec.allows(device.request) for device in state.entitlement.devices)
