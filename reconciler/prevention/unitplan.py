"""What to tell a container's unit, and whether the next reload or update would take its devices. Pure."""

from collections.abc import Mapping, Set
from contextlib import suppress
from typing import NamedTuple

from reconciler.core.devices import Grant
from reconciler.core.filters import ActualFilter, DesiredFilter
from reconciler.core.record import Cause
from reconciler.core.status import EMPTIED, Risk
from reconciler.entitlement.drift import MAX_NAMED
from reconciler.prevention.policy import Change, ObstacleError, Policy
from reconciler.reconcile.state import ContainerState, UnitState
from reconciler.sources.unitfiles import Entry

_PINNED = "the unit attaches a pinned program (BPFProgram=), which DeviceAllow= cannot change"


class Review(NamedTuple):
    """What a unit's DeviceAllow= list lacks, and which of our entries in it no longer apply."""

    ours: Mapping[Grant, int]  # the recorded entries that are still there
    missing: Set[Grant]  # and those that are not
    stale: str  # a message that names those that no longer apply
    wants_addition: bool
    obstacle: str  # why the devices cannot be added
    was_reset: bool
    unsaved: tuple[Entry, ...] = ()  # entries of ours to send again


class UnitPlan(NamedTuple):
    change: Change | None = None
    obstacle: str = ""
    stale_entries: str = ""  # why they stay, if they do


def review(state: ContainerState, policy: Policy, recorded: Mapping[Grant, int], *, prevent: bool) -> Review:
    desired = state.desired
    ours = {grant: prior for grant, prior in recorded.items() if policy.lists(grant)}
    rules = ", ".join(f"`{grant.rule}`" for grant in sorted(desired.ended(ours))[:MAX_NAMED])
    omitted = policy.omits(desired.needed)
    why_not = _why_not_to_add(state, policy, recorded) if prevent and omitted else ""
    is_pinned = prevent and _is_denied_by_pinned_program(state, policy)
    return Review(
        ours,
        missing=recorded.keys() - ours.keys(),
        stale=rules
        and f"the container's unit still has {rules}, which the reconciler added and which no longer applies",
        wants_addition=prevent and bool(omitted) and not why_not,
        obstacle=_PINNED if is_pinned else why_not,
        was_reset=not set(state.unit.protected).isdisjoint(omitted),
    )


def _why_not_to_add(state: ContainerState, policy: Policy, recorded: Mapping[Grant, int]) -> str:
    unit, description = policy.unit, state.description
    if not unit.name.endswith(".scope"):
        return f"{unit.name} outlives its processes; add DeviceAllow= lines to the unit yourself"
    had_entries = recorded or (description and (description.has_bundle or any(description.unit_lists)))
    if had_entries and not unit.allow:
        return EMPTIED
    if Cause.PROGRAM in state.check.evidence.access.released.values():
        return "another program's denials hide what changing the unit would take away"
    return ""


def _is_denied_by_pinned_program(state: ContainerState, policy: Policy) -> bool:
    """crun 1.23 and later pin a program that allows what the OCI spec allows, and nothing else."""
    return policy.unit.has_pinned_program and not _started_with_all_in_spec(state)


def _started_with_all_in_spec(state: ContainerState) -> bool:
    """`podman update` may have removed rules from the spec since."""
    assert state.container
    spec = state.container.spec
    return all(spec.allows(device.request) or spec.lost_rule_for(device) for device in state.desired.needed)


def plan(
    state: ContainerState, policy: Policy, found: Review, actual: ActualFilter, *, prevent: bool
) -> UnitPlan:
    """`actual` is what a call to systemd has to preserve."""
    assert state.container
    desired, spec = state.desired, state.container.spec
    change, obstacle = None, found.obstacle
    if found.wants_addition or found.unsaved:
        try:
            change = policy.addition(
                desired if found.wants_addition else DesiredFilter(gpus=desired.gpus), spec, actual
            )
            change = change._replace(entries=tuple((dict(found.unsaved) | dict(change.entries)).items()))
        except ObstacleError as error:
            obstacle = str(error)
    if not found.stale:
        return UnitPlan(change, obstacle)
    if found.wants_addition:
        with suppress(ObstacleError):  # a device that cannot be added must not keep stale entries in the unit
            return UnitPlan(policy.revision(desired, spec, actual, found.ours, adding=True), obstacle)
    try:
        return UnitPlan(policy.revision(desired, spec, actual, found.ours, adding=False), obstacle)
    except ObstacleError as error:
        return UnitPlan(change, obstacle, f"{found.stale}, but {error}")


def blocked(found: Review, why: str) -> UnitPlan:
    """The plan when the unit must be left as it is."""
    obstacle = why if found.wants_addition else found.obstacle
    return UnitPlan(None, obstacle, found.stale and f"{found.stale}, but {why}")


def assess(
    state: ContainerState, policy: Policy, update_risk: Risk | None, ours: Mapping[Grant, int]
) -> UnitState:
    assert state.container
    desired, spec, unit = state.desired, state.container.spec, policy.unit
    name = f"its systemd {unit.name.rpartition('.')[2]}"
    omitted = policy.omits(desired.needed)
    if omitted:
        risk = Risk(True, f"{name} does not list {' '.join(device.number for device in omitted[:MAX_NAMED])}")
    elif _is_denied_by_pinned_program(state, policy):
        risk = Risk(True, f"{name} attaches the runtime's pinned program again on each reload")
    elif update_risk:
        risk = update_risk
    elif unit.filters:
        risk = Risk(False, f"{name} lists its devices")
    elif unit.has_pinned_program:
        risk = Risk(False, f"{name} attaches the runtime's pinned program, which allows its devices")
    else:
        risk = Risk(False, f"{name} has no device policy")
    # On v2 another program may keep these closed.
    unexpected = (gpu for gpu in desired.unexpected_gpus if unit.filters and not spec.allows(gpu.request))
    listed_excess = tuple(gpu for gpu in unexpected if policy.rules.allows(gpu.request))
    relies_on_ours = bool(ours and policy.without(ours).omits(desired.needed))
    needs_reconciler = True if relies_on_ours or _has_outgrown_its_spec(state, policy) else risk.at_risk
    return UnitState(
        risk,
        () if omitted else desired.needed,
        listed_excess,
        is_lifted=not unit.filters,
        needs_reconciler=needs_reconciler,
        relies_on_ours=relies_on_ours,
    )


def _has_outgrown_its_spec(state: ContainerState, policy: Policy) -> bool:
    """A runtime's scope starts with the spec's devices at most, whoever added the others."""
    unit = policy.unit
    is_runtimes = unit.name.endswith(".scope") and bool(state.description and state.description.has_bundle)
    return is_runtimes and unit.filters and not _started_with_all_in_spec(state)
