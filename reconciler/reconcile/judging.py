"""Has `entitlement.losses` judge a container's filter before a repair, and records the answer.

- A whole wipe is not judged, so that its repair waits for nothing.
- A v1 list is written one rule at a time, so a partial loss there is `Unfinished` until the list has been
  still for a while. Nothing is repaired or released until then.
- If only denials led to a pending loss, a rewrite that follows is another writer's, and makes it final.
- Half of an update by an old runc is no decision, however long it has been still.
"""

import time
from collections.abc import Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.recordstore import RecordStore
from reconciler.core.devices import Device, Driver, Number
from reconciler.core.filters import ActualFilter, Verdicts
from reconciler.core.record import Access, Cause
from reconciler.entitlement import losses
from reconciler.reconcile.evidence import decided, saved
from reconciler.reconcile.state import Check, Inputs, Unfinished
from reconciler.reconcile.updates import NotNowError, StuckUpdateError, UpdateGuard
from reconciler.sources.mountinfo import mounted_nodes

# A partial loss in a v1 list is judged once the list has been still for this many seconds.
STILL = 0.25
# If systemd has only stalled, it is about to write our own entries, and we would then take those away.
STILL_WITH_OUR_ENTRIES = 1.0
LONGEST_WAIT = 5.0


class Writes(NamedTuple):
    """What the events since the last check showed."""

    to_list: bool = False  # a v1 list was written
    is_rewrite: bool = False  # they were those of an owner applying its whole list
    is_denial: bool = False  # they were only denials, as when someone writes to devices.deny by hand


def may_be_unmounted(check: Check, inputs: Inputs) -> bool:
    """Whether an unmount alone may have ended a grant of ours. It changes nothing in the filter."""
    return (check.has_copies or check.has_listed_grants) and _have_mounts_changed(check, inputs)


def _have_mounts_changed(check: Check, inputs: Inputs) -> bool:
    known, init = check.evidence.access, inputs.description.init
    if not (init and known.mounted):
        return False
    mounts = mounted_nodes(inputs.node.config.paths.proc, init.pid)
    return losses.have_mounts_changed(known, check.entitlement, mounts)


def with_decisions(
    check: Check,
    inputs: Inputs,
    device_filter: DeviceFilter,
    actual: ActualFilter,
    writes: Writes,
    guard: UpdateGuard | None,
) -> tuple[Check, ActualFilter]:
    """Returns the filter too, because it is read again if the desired filter has changed."""
    if earlier := check.unfinished:
        is_unexplained = not writes.to_list and earlier.rules != frozenset(actual.witnesses())
        if earlier.access and is_unexplained and time.monotonic() - earlier.first_seen < LONGEST_WAIT:
            return check, actual  # the events that say who wrote are still to be read
        check = check._replace(unfinished=None)
        if earlier.access and losses.is_rewritten(actual, after_rewrite=writes.is_rewrite):
            released = {**check.evidence.access.released, **earlier.access.released}
            access = replace(earlier.access, released=released)
            check, actual = _with_access(check, inputs, device_filter, actual, access)
    known, entitlement = check.evidence.access, check.entitlement

    def is_runtimes(program: Verdicts) -> bool:
        """A tool that takes the last GPU away leaves a program like the runtime's, but removes the node."""
        spec, inventory = inputs.description.spec, inputs.node.inventory
        is_alike = losses.allows_the_spec(program, spec, entitlement, inventory)
        return is_alike and not (known.made or _have_mounts_changed(check, inputs))

    needed = entitlement.desired.needed
    is_wipe = losses.is_plain_wipe(
        known, needed, actual, after_rewrite=writes.is_rewrite, is_runtimes=is_runtimes
    )
    if is_wipe or not entitlement.is_judged:
        return check, actual

    look = _look(check, inputs, device_filter.store, actual)
    access, is_final, wants_description = losses.judge(known, look)
    unfinished = None if is_final else _still_unfinished(earlier, look, writes, access)
    # A program is replaced in one step, so on v2 only the new description is worth waiting for.
    if unfinished and (actual.has_list or not earlier or check.needs_description):
        is_due = check.needs_description or (wants_description and not earlier)
        return check._replace(unfinished=unfinished, is_met=False, needs_description=is_due), actual
    try:
        if guard and not is_final:
            guard.check()  # half of an update by runc is no decision, however long it has been still
            if device_filter.read(entitlement.desired).fingerprint != actual.fingerprint:
                raise NotNowError  # the update has ended since our first read
    except StuckUpdateError:
        return check, actual
    except NotNowError:
        return check._replace(unfinished=earlier, is_met=False), actual
    return _with_access(check, inputs, device_filter, actual, access)


def _with_access(
    check: Check, inputs: Inputs, device_filter: DeviceFilter, actual: ActualFilter, access: Access
) -> tuple[Check, ActualFilter]:
    if access == check.evidence.access:
        return check, actual
    evidence = check.evidence._replace(access=access)
    if access.released == check.evidence.access.released:
        return saved(check._replace(evidence=evidence), device_filter.store), actual
    kept_again = check.evidence.access.released.keys() - access.released.keys()
    check = saved(decided(check, inputs, evidence), device_filter.store)
    note_unlisted(device_filter.store, kept_again - (access.allowed or set()))
    _forget_removed_grants(device_filter.store, access, actual)
    return check, device_filter.read(check.entitlement.desired)


def _look(check: Check, inputs: Inputs, store: RecordStore, actual: ActualFilter) -> losses.Look:
    description, entitlement, node = inputs.description, check.entitlement, inputs.node
    init = description.init if entitlement.desired.needed else None
    return losses.Look(
        check.evidence.container,
        entitlement,
        node.inventory,
        actual,
        store.latest(),
        mounts=init and mounted_nodes(node.config.paths.proc, init.pid),
        created_at=description.created / 1e9,
    )


def _still_unfinished(
    earlier: Unfinished | None, look: losses.Look, writes: Writes, access: Access
) -> Unfinished | None:
    """None once we have waited long enough."""
    now, rules = time.monotonic(), frozenset(look.actual.witnesses())
    found = earlier
    if not found or writes.to_list or found.rules != rules:
        is_by_hand = writes.is_denial and not losses.is_rewritten(look.actual, after_rewrite=False)
        found = Unfinished(rules, now, found.first_seen if found else now, access if is_by_hand else None)
    patience = STILL_WITH_OUR_ENTRIES if look.record.unit else STILL
    return found if now - found.unchanged_since < patience and now - found.first_seen < LONGEST_WAIT else None


def _forget_removed_grants(store: RecordStore, access: Access, actual: ActualFilter) -> None:
    """A later rule with the numbers of a grant that someone has removed is theirs, and not ours."""
    record, closed = store.latest(), access.released.keys() - (access.allowed or set())
    # On v2 it is systemd's program that denies such a device, so the unit no longer has our entry.
    unlisted = {n for n in closed if access.released[n] == Cause.CLOSED and not actual.has_list}
    for field, grants, numbers in (("filter", record.filter, closed), ("unit", record.unit, unlisted)):
        if gone := {grant for grant in grants if grant.number in numbers}:
            store.change_grants(field, {}, gone)


def with_search_for_new_nodes(check: Check) -> Check:
    """Asks for a look at the container's nodes, if a device's rule has come or gone or its major is new."""
    access, moved = check.evidence.access, check.entitlement.moved
    sought = {(number, number in (access.allowed or ())) for number in access.added}
    sought.update((device.pair, True) for device in moved)
    if sought == check.sought:
        return check
    is_due = check.needs_description or not sought <= check.sought
    return check._replace(sought=frozenset(sought), needs_description=is_due)


def with_node_search(check: Check) -> Check:
    """A wipe takes the rules of added devices too. Their nodes now decide which of them come back."""
    access = check.evidence.access
    return check._replace(needs_description=True) if access.added or access.made else check


def after_repair(
    check: Check, device_filter: DeviceFilter, actual: ActualFilter, written: Sequence[Device]
) -> Check:
    known, entitlement = check.evidence.access, check.entitlement
    access = losses.after_repair(known, entitlement, check.evidence.container.spec, actual, written)
    check = with_node_search(check)
    if access is known:
        return check
    return saved(check._replace(evidence=check.evidence._replace(access=access)), device_filter.store)


def was_rewritten(
    known: Access, check: Check, actual: ActualFilter, device_filter: DeviceFilter, writes: Writes
) -> bool:
    """Whether a loss shows that the container would lose its GPUs again. `known` is from the look before."""
    # A runtime starts a container with its devices, but a configured cgroup may never have had them.
    is_since_start = not check.good_at and bool(check.inputs and check.inputs.description.init)
    gpus = (device for device in check.entitlement.desired.needed if device.driver == Driver.GPU)
    had = [device for device in gpus if is_since_start or device.pair in (known.allowed or ())]
    lost = {d.pair for d in had if not (actual.allows(d.request) or actual.beyond_reach(d))}
    # On v1 systemd denies everything for a moment, even if the unit lists the devices.
    is_listed = actual.has_list and lost <= (device_filter.store.latest().listed or set())
    return bool(lost) and not (is_listed and losses.is_rewritten(actual, after_rewrite=writes.to_list))


def note_unlisted(store: RecordStore, kept_again: Set[Number]) -> None:
    """The unit lacks these until we add them, so a rewrite that takes them meanwhile is a wipe."""
    record = store.latest()
    if kept_again and record.listed is not None:
        store.update(unlisted=record.unlisted | kept_again)
