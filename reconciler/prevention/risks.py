"""Forecasts whether a container would lose its devices at the next reload or update."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from reconciler.base.errors import UnreadableError
from reconciler.base.threads import in_thread
from reconciler.cgroup.filter import DeviceFilter
from reconciler.core import ids
from reconciler.core.container import Container
from reconciler.core.devices import Grant
from reconciler.core.record import Loss
from reconciler.core.status import Risk
from reconciler.prevention import unitplan
from reconciler.prevention.policy import NUMERIC_ENTRIES, UNSAVED, Policy
from reconciler.prevention.unitplan import UnitPlan
from reconciler.reconcile import lookups
from reconciler.reconcile.state import ContainerState, TrackedContainer, UnitState
from reconciler.sources import bundle, podman, runtimes
from reconciler.sources.host import Host
from reconciler.sources.unitfiles import Entry

T = TypeVar("T")


async def compute(state: ContainerState, call: Callable[[], T]) -> T:
    return await in_thread(call) if state.check.is_large else call()


async def with_unit(
    host: Host,
    tracked: TrackedContainer,
    state: ContainerState,
    policy: Policy,
    plan: UnitPlan,
    ours: Mapping[Grant, int],
    unsaved: tuple[Entry, ...],
) -> UnitState:
    update_risk = await _of_update(host, tracked, is_pinned=policy.unit.has_pinned_program)
    forecast = await compute(state, partial(unitplan.assess, state, policy, update_risk, ours))
    risk, needs_reconciler, stale_entries = forecast.risk, forecast.needs_reconciler, plan.stale_entries
    if needs_reconciler is False and policy.unit.filters:
        needs_reconciler = await _was_left_out_of_unit(host, tracked, policy.version)
    risk = risk._replace(obstacle=plan.obstacle if risk.at_risk else "")
    if any(access == "rwm" for _, access in unsaved):
        risk = Risk(True, "the next reload removes its devices from its systemd scope", UNSAVED)
    elif unsaved:
        stale_entries = f"the next reload brings back a grant that the reconciler has ended: {UNSAVED}"
    return forecast._replace(risk=risk, needs_reconciler=needs_reconciler, stale_entries=stale_entries)


async def without_unit(host: Host, tracked: TrackedContainer) -> UnitState:
    """For a container that has no systemd unit of its own."""
    container = tracked.state.description
    if tracked.cgroup.user:
        risk = Risk(False, "a rootless container has no device filter of its own to rewrite")
        return UnitState(risk, needs_reconciler=False)
    if container and (container.manager or container.lxc_name):
        # If its manager's config leaves out devices that it needs, each start needs a repair.
        risk = Risk(False, "its manager writes its device rules, and no reload changes them")
        return UnitState(risk, needs_reconciler=tracked.state.check.has_listed_grants)
    risk = await _of_update(host, tracked, is_pinned=False) or Risk(False, "no systemd unit owns its cgroup")
    return UnitState(risk, needs_reconciler=risk.at_risk)


async def _of_update(host: Host, tracked: TrackedContainer, *, is_pinned: bool) -> Risk | None:
    """The risk that no unit can remove. An update leaves a program that crun has pinned."""
    state, container = tracked.state, tracked.state.description
    if not container or not container.has_bundle:
        return None
    is_in_spec = await compute(state, partial(_is_all_in_spec, state))
    if container.runtime == "podman":
        is_exposed = container.is_cruns and not is_pinned
        return await _of_podman(host, container, is_in_spec=is_in_spec) if is_exposed else None
    if container.is_cruns:
        # Of containerd's clients, its CRI plugin and nerdctl send the spec's devices with each update.
        is_sent = container.runtime == "containerd" and (
            container.pod or bundle.NERDCTL_NAME in container.spec.annotations
        )
        risk = Risk(True, "containerd has crun apply the OCI spec's device rules on every update")
        return risk if is_sent and not (is_pinned or is_in_spec) else None
    if is_in_spec and host.hierarchies[0].version != 1:
        return None
    try:
        version = await lookups.runc_version(host, tracked)
    except UnreadableError as error:
        return None if is_in_spec else Risk(None, str(error))
    risk = Risk(True, f"runc {version} rewrites the device rules on every update")
    return risk if tracked.state.is_old_runc and not is_in_spec else None


async def _of_podman(host: Host, container: Container, *, is_in_spec: bool) -> Risk | None:
    # Podman remembers the devices from --device. NVIDIA's CDI specs give themselves away by this value.
    is_by_cdi = container.spec.env.get("NVIDIA_VISIBLE_DEVICES") == ids.VOID
    if not podman.has_rules_to_apply(container.spec) or (is_in_spec and not is_by_cdi):
        return None
    try:
        version = await host.runtimes.podman()
    except UnreadableError as error:
        return Risk(None, str(error))
    if not version or not podman.rewrites_on_update(version):
        return None
    return Risk(True, f"in Podman {version}, `podman update` drops the devices from CDI or a hook")


async def _was_left_out_of_unit(host: Host, tracked: TrackedContainer, systemd: int) -> bool:
    """Whether its unit started without a device of the spec, for want of a link in /dev/char.

    That holds even if the unit lists it now, and whoever added it.
    """
    state, description = tracked.state, tracked.state.description
    lists = description.unit_lists if description and not description.is_cruns else ()
    if not lists or any(all(f"/dev/char/{d.number}" in each for d in state.desired.needed) for each in lists):
        return False
    try:
        return systemd < NUMERIC_ENTRIES or runtimes.runc_needs_links(
            await lookups.runc_version(host, tracked) or ""
        )
    except UnreadableError:
        return False


def note_losses(device_filter: DeviceFilter, *, is_new: bool, is_explained: bool) -> Loss:
    """Records the losses, which outrank any forecast. `is_explained` says that the unit lacked devices."""
    store = device_filter.store
    earlier = store.read().loss
    loss = Loss.UNEXPLAINED if is_new else earlier
    if loss and is_explained:
        loss = Loss.EXPLAINED
    if loss != earlier:
        store.update(loss=loss)
    return loss


def _is_all_in_spec(state: ContainerState) -> bool:
    container = state.container
    return all(container and container.spec.allows(device.request) for device in state.desired.needed)
