"""The risks to a container that its unit does not show: an update, or whatever took its devices before."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from reconciler.base.errors import UnreadableError
from reconciler.base.threads import in_thread
from reconciler.cgroup.filter import DeviceFilter
from reconciler.core import ids
from reconciler.core.model import Container, Risk
from reconciler.core.policy import NUMERIC_ENTRIES
from reconciler.core.record import Loss
from reconciler.reconcile.state import ContainerState
from reconciler.sources import bundle, podman, versions
from reconciler.sources.host import Host

T = TypeVar("T")


class UpdateRisk(NamedTuple):
    """The risk from an update, which no unit can remove."""

    risk: Risk | None = None
    is_old_runc: bool | None = None


async def compute(state: ContainerState, call: Callable[[], T]) -> T:
    return await in_thread(call) if state.result.is_large else call()


async def of_update(host: Host, state: ContainerState, *, is_pinned: bool = False) -> UpdateRisk:
    """`is_pinned` says that crun has pinned its program, which an update then leaves alone."""
    description = state.description
    if not description or not description.has_bundle:
        return UpdateRisk()
    container, is_in_spec = description.container, await compute(state, partial(_is_all_in_spec, state))
    if container.runtime == "podman":
        is_exposed = description.is_cruns and not is_pinned
        return UpdateRisk(await _of_podman(host, container, is_in_spec=is_in_spec) if is_exposed else None)
    if description.is_cruns:
        # Of containerd's clients, its CRI plugin and nerdctl send the spec's devices with each update.
        is_sent = container.runtime == "containerd" and (
            container.pod or bundle.NERDCTL_NAME in container.spec.annotations
        )
        risk = Risk(True, "containerd has crun apply the OCI spec's device rules on every update")
        return UpdateRisk(risk if is_sent and not (is_pinned or is_in_spec) else None)
    if is_in_spec and host.hierarchies[0].version != 1:
        return UpdateRisk()
    try:
        version = await _runc_version(host, state)
    except UnreadableError as error:
        return UpdateRisk(None if is_in_spec else Risk(None, str(error)))
    is_old = versions.runc_rewrites_on_update(version) if version else None
    risk = Risk(True, f"runc {version} rewrites the device rules on every update")
    return UpdateRisk(risk if is_old and not is_in_spec else None, is_old)


async def _runc_version(host: Host, state: ContainerState) -> str | None:
    assert state.description
    is_dockers = state.description.container.runtime == "docker"
    return await host.ask_runc_version(state.description.runtime_binary, docker=is_dockers)


async def _of_podman(host: Host, container: Container, *, is_in_spec: bool) -> Risk | None:
    # Podman remembers the devices from --device. NVIDIA's CDI specs give themselves away by this value.
    is_by_cdi = container.spec.env.get("NVIDIA_VISIBLE_DEVICES") == ids.VOID
    if not podman.has_rules_to_apply(container.spec) or (is_in_spec and not is_by_cdi):
        return None
    try:
        version = await host.ask_podman_version()
    except UnreadableError as error:
        return Risk(None, str(error))
    if not version or not podman.rewrites_on_update(version):
        return None
    return Risk(True, f"in Podman {version}, `podman update` drops the devices from CDI or a hook")


async def was_left_out_of_unit(host: Host, state: ContainerState, systemd: int) -> bool:
    """Whether its unit started without a device of the spec, for want of a link in /dev/char.

    That holds even if the unit lists it now, and whoever added it.
    """
    description = state.description
    lists = description.container.unit_lists if description and not description.is_cruns else ()
    if not lists or any(all(f"/dev/char/{d.number}" in each for d in state.goal.needed) for each in lists):
        return False
    try:
        return systemd < NUMERIC_ENTRIES or versions.runc_needs_links(await _runc_version(host, state) or "")
    except UnreadableError:
        return False


def note_losses(device_filter: DeviceFilter, *, is_new: bool, is_explained: bool) -> Loss:
    """Records the losses, which outrank any forecast. `is_explained` says that the unit lacked devices."""
    ledger = device_filter.ledger
    earlier = ledger.read().loss
    loss = Loss.UNEXPLAINED if is_new else earlier
    if loss and is_explained:
        loss = Loss.EXPLAINED
    if loss != earlier:
        ledger.update(loss=loss)
    return loss


def without_unit(state: ContainerState, update: UpdateRisk) -> tuple[Risk, bool | None]:
    """The risk to a container that has no systemd unit of its own, and whether it needs the reconciler."""
    description = state.description
    if state.site.user:
        return Risk(False, "a rootless container has no device filter of its own to rewrite"), False
    if description and (description.manager or description.lxc_name):
        # If its manager's config leaves out devices that it needs, each start needs a repair.
        risk = Risk(False, "its manager writes its device rules, and no reload changes them")
        return risk, state.result.has_listed_grants
    risk = update.risk or Risk(False, "no systemd unit owns its cgroup")
    return risk, risk.at_risk


def _is_all_in_spec(state: ContainerState) -> bool:
    container = state.container
    return all(container and container.spec.allows(device.request) for device in state.goal.needed)
