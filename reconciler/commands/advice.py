"""Adapts hints to this node, for `explain` and `doctor`.

`once` and the daemon do not collect the facts that this needs.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from reconciler.base.cached import cached
from reconciler.base.errors import UnreadableError
from reconciler.commands import nodefacts
from reconciler.core import diagnosis
from reconciler.core.findings import Code, Finding
from reconciler.core.model import Container
from reconciler.reconcile.state import ContainerState
from reconciler.sources.host import Host
from reconciler.sources.nvidia.toolkit import read_toolkit

_TURN_OFF = "Set no-cgroups = false in the toolkit's config, then recreate the GPU containers."
_LEAVE_ON = (
    "Leave no-cgroups on, because a rootless engine on this node needs it. For containers that root "
    "starts, pass the GPUs through CDI, or name each device node with --device."
)


class Advisor:
    def __init__(self, host: Host, states: Iterable[ContainerState]) -> None:
        self._host = host
        self._states = {state.container.id: state for state in states if state.container}

    @cached
    def _is_rootless(self) -> bool:
        return nodefacts.has_rootless_engine(self._host)

    def fit(self, finding: Finding) -> Finding:
        state = self._states.get(finding.container or "")
        container = state.container if state else None
        if state and container and finding.code == Code.HOOK_NEVER_RAN.code and not container.spec.hook:
            return self._explain_missing_hook(finding, state, container)
        return finding._replace(hint=self._hint(finding, container) or finding.hint)

    def _hint(self, finding: Finding, container: Container | None) -> str:
        is_configured = bool(container and container.runtime == "config")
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
            container = replace(container, injection=container.injection._replace(toolkit=toolkit))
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
