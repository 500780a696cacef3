"""Makes one change to a container's unit, so that it denies nothing and does not overrule the unit's owner.

systemd cannot make a change depend on the old list, and it applies the whole list after any change. So:

- The unit is read again as late as possible before the call, and once more after it.
- Our entries are recorded before the call, and forgotten only once their end has been saved.
- If the owner's change has crossed ours, ours is taken back.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping, Set
from contextlib import ExitStack, nullcontext
from dataclasses import replace

from reconciler.base import counters
from reconciler.base.errors import UnreadableError, reason
from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.v2 import HiddenError
from reconciler.core.devices import Grant
from reconciler.entitlement import losses
from reconciler.entitlement.drift import MAX_NAMED
from reconciler.prevention import shield
from reconciler.prevention.policy import Change, Policy, Unit, crossing
from reconciler.prevention.systemd import RefusedError, Systemd
from reconciler.prevention.unitplan import Review, UnitPlan
from reconciler.reconcile import lookups
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import ContainerState, TrackedContainer
from reconciler.reconcile.updates import NotNowError, guard_of
from reconciler.sources.unitfiles import Entry, saved_entries

log = logging.getLogger(__name__)


class UnitChanges:
    def __init__(
        self, engine: Engine, systemd: Systemd, is_quiet: Callable[[TrackedContainer], bool]
    ) -> None:
        """`is_quiet` says that no program has rewritten the container's v1 list recently."""
        self._engine = engine
        self._host = engine.host
        self._systemd = systemd
        self._is_quiet = is_quiet
        self._shields = shield.Shields()

    def remove_leftovers(self, tracked: TrackedContainer) -> None:
        if directory := self._list_directory(tracked):
            shield.remove_leftovers(directory)

    def unsaved(self, policy: Policy, ours: Collection[Grant]) -> tuple[Entry, ...]:
        """The entries for those grants that the next reload would undo."""
        saved = saved_entries(self._host.config.paths, policy.unit.name) if ours else None
        return () if saved is None else policy.unsaved(saved, ours)

    async def carry_out(
        self, tracked: TrackedContainer, state: ContainerState, policy: Policy, plan: UnitPlan, found: Review
    ) -> tuple[UnitPlan, Policy]:
        """Returns the plan as it turned out, and the unit after it. Raises NotNowError or UnreadableError.

        `state` is the one that the plan was made for.
        """
        # Forget our entries that are gone: if one comes back, another program has added it.
        gone = found.missing - set(state.desired.grants)
        if change := plan.change:
            try:
                after = await self._change(tracked, state, policy.unit, change)
            except RefusedError as error:
                await self._record(tracked, {}, set(change.added) - found.ours.keys())
                return UnitPlan(None, str(error), found.stale and f"{found.stale}, but {error}"), policy
            policy, gone = replace(policy, unit=after), (gone | set(change.withdrawn)) - set(change.added)
        # An entry whose end was not saved comes back with the next reload, and is then still ours.
        if gone and not self.unsaved(policy, gone):
            await self._record(tracked, {}, gone)
        return plan, policy

    async def _change(
        self, tracked: TrackedContainer, state: ContainerState, unit: Unit, change: Change
    ) -> Unit:
        await lookups.lift_guard(self._host, tracked)
        guard = guard_of(self._host, tracked.state)
        async with guard.locked_for_a_call() if guard else nullcontext():
            # This comes first, or the record could claim an entry that the owner has just added.
            if not unit.is_same_as(await self._systemd.unit(unit.name)):
                raise NotNowError
            self._check_current(tracked, state)
            await self._record(tracked, dict(zip(change.added, change.prior, strict=True)), frozenset())
            self._check_current(tracked, state)
            try:
                after = await self._send(unit, change, self._list_directory(tracked))
            except UnreadableError:
                counters.FAILED_PREVENTIONS.inc()
                raise
        if not after:
            log.info(
                "its unit's owner changed it at the same time, so our change is undone",
                extra=state.log_fields,
            )
            await self._record(tracked, {}, set(change.added))
            raise NotNowError
        counters.PREVENTIONS.inc()
        _log_change(state, change)
        return after

    def _check_current(self, tracked: TrackedContainer, state: ContainerState) -> None:
        """Raises NotNowError unless its devices and its filter are still those that the plan was made for."""
        inputs, now = state.check.inputs, tracked.state.check
        is_same = now.revision == state.check.revision and not (now.unfinished or now.needs_description)
        if not (is_same and inputs and self._engine.still_holds(tracked, inputs) and self._is_quiet(tracked)):
            self._host.refresh_majors()
            raise NotNowError

    async def _record(self, tracked: TrackedContainer, added: Mapping[Grant, int], gone: Set[Grant]) -> None:
        await self._engine.filters.use(
            tracked, lambda opened: opened.store.change_grants("unit", added, gone)
        )

    async def _send(self, unit: Unit, change: Change, list_directory: str) -> Unit | None:
        """Returns the unit as read back, or None if the owner's change crossed ours, which is then undone.

        `list_directory` is the unit's v1 cgroup, if it has one. Raises UnreadableError.
        """
        systemd = self._systemd
        with ExitStack() as stack:
            try:
                if list_directory:
                    stack.enter_context(self._shields.over(list_directory))
            except OSError as error:
                raise RefusedError(
                    f"cannot keep systemd from denying every device: {reason(error)}"
                ) from error
            await systemd.allow(unit.name, change.entries, reset=False)
            # systemd has applied the list by the time that it answers another call.
            after = await systemd.unit(unit.name)
        if list_directory:
            await asyncio.sleep(shield.LINGERS)
            after = await systemd.unit(unit.name)
        if not after:
            return unit
        if (owners := crossing(unit, change, after)) is not None:
            await systemd.allow(unit.name, owners, reset=True)
            return None
        if list_directory and not after.is_same_as(change.applied_to(unit)):
            # The shield may have kept the owner from taking a device away, so have the list applied again.
            await systemd.set_policy(unit.name, after.policy)
        return after

    def _list_directory(self, tracked: TrackedContainer) -> str:
        """The directory of its v1 cgroup. Empty on v2."""
        hierarchy = self._host.hierarchies[0]
        return hierarchy.directory(tracked.cgroup.path) if hierarchy.version == 1 else ""

    def close(self) -> None:
        self._shields.close()


def _log_change(state: ContainerState, change: Change) -> None:
    fields = state.log_fields | {"evidence": state.entitlement.evidence}
    if change.withdrawn:
        rules = ", ".join(str(grant.rule) for grant in change.withdrawn[:MAX_NAMED])
        log.info(
            "withdrew stale devices from its unit", extra=fields | {"devices": rules, "result": "withdrawn"}
        )
    else:
        paths = " ".join(path for path, _ in change.entries[:MAX_NAMED])
        log.info("added its devices to its unit", extra=fields | {"devices": paths, "result": "prevented"})


def note_unit(state: ContainerState, policy: Policy, device_filter: DeviceFilter) -> bool:
    """Records what the unit lists, which its next rewrite leaves. Returns whether that shows a decision."""
    desired, store, entitlement = state.desired, device_filter.store, state.entitlement
    if not (entitlement.is_judged and policy.unit.filters):
        return False
    record, omitted = store.read(), policy.omits(desired.needed)
    access, unlisted = record.access, frozenset(device.pair for device in omitted)
    listed = frozenset(device.pair for device in desired.needed) - unlisted
    unlisted |= record.unlisted - listed  # a command may have just undone a release
    if (listed, unlisted) == (record.listed, record.unlisted):
        return False
    try:
        actual = device_filter.read(desired)
    except HiddenError:
        return False
    if actual.has_list and not entitlement.is_standing_order:
        access = losses.by_unit(record, state.check.evidence.container, desired.needed, listed)
    # A device that is closed already may have just been taken from the unit on purpose.
    closed = {device.pair for device in omitted if not actual.allows(device.request)} - record.unlisted
    unlisted = unlisted.difference(closed, access.released)
    if store.read().access is record.access:  # or a command has just written
        store.update(listed=listed, unlisted=unlisted, access=access)
    return access is not record.access
