"""Has `core.losses` judge a container's filter before a repair, and records the answer."""

import time
from collections.abc import Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.ledger import Ledger
from reconciler.cgroup.v2 import HiddenError
from reconciler.core import losses
from reconciler.core.actual import Actual, Verdicts
from reconciler.core.devices import Device, Driver, Number
from reconciler.core.model import Container
from reconciler.core.policy import Policy
from reconciler.core.record import Access, Cause
from reconciler.reconcile import evidence
from reconciler.reconcile.state import ContainerState, Inputs, Result, Unfinished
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


NO_WRITES = Writes()


def may_be_unmounted(result: Result, inputs: Inputs) -> bool:
    """Whether an unmount alone may have ended a grant of ours. It changes nothing in the filter."""
    return (result.has_copies or result.has_listed_grants) and _have_mounts_changed(result, inputs)


def _have_mounts_changed(result: Result, inputs: Inputs) -> bool:
    known, init = result.seen.access, inputs.description.init
    if not (init and known.mounted):
        return False
    mounts = mounted_nodes(inputs.node.config.paths.proc, init.pid)
    return losses.have_mounts_changed(known, result.expectation.entitlement, mounts)


def with_decisions(
    result: Result,
    inputs: Inputs,
    device_filter: DeviceFilter,
    actual: Actual,
    writes: Writes,
    guard: UpdateGuard | None,
) -> tuple[Result, Actual]:
    """Returns the filter too, because it is read again if the goal has changed."""
    if earlier := result.unfinished:
        is_unexplained = not writes.to_list and earlier.rules != frozenset(actual.witnesses())
        if earlier.access and is_unexplained and time.monotonic() - earlier.first_seen < LONGEST_WAIT:
            return result, actual  # the events that say who wrote are still to be read
        result = result._replace(unfinished=None)
        if earlier.access and losses.is_rewritten(actual, after_rewrite=writes.is_rewrite):
            released = {**result.seen.access.released, **earlier.access.released}
            access = replace(earlier.access, released=released)
            result, actual = _with_access(result, inputs, device_filter, actual, access)
    known, expectation = result.seen.access, result.expectation

    def is_runtimes(program: Verdicts) -> bool:
        """A tool that takes the last GPU away leaves a program like the runtime's, but removes the node."""
        spec, inventory = inputs.description.container.spec, inputs.node.inventory
        is_alike = losses.allows_the_spec(program, spec, expectation.entitlement, inventory)
        return is_alike and not (known.made or _have_mounts_changed(result, inputs))

    needed = expectation.goal.needed
    is_wipe = losses.is_plain_wipe(
        known, needed, actual, after_rewrite=writes.is_rewrite, is_runtimes=is_runtimes
    )
    if is_wipe or not (expectation.is_judged and expectation.container):
        return result, actual

    look = _look(expectation.container, result, inputs, device_filter.ledger, actual)
    access, is_final, wants_description = losses.judge(known, look)
    unfinished = None if is_final else _still_unfinished(earlier, look, writes, access)
    # A program is replaced in one step, so on v2 only the new description is worth waiting for.
    if unfinished and (actual.has_list or not earlier or result.needs_description):
        is_due = result.needs_description or (wants_description and not earlier)
        return result._replace(unfinished=unfinished, is_met=False, needs_description=is_due), actual
    try:
        if guard and not is_final:
            guard.check()  # half of an update by runc is no decision, however long it has been still
            if device_filter.read(expectation.goal).fingerprint != actual.fingerprint:
                raise NotNowError  # the update has ended since our first read
    except StuckUpdateError:
        return result, actual
    except NotNowError:
        return result._replace(unfinished=earlier, is_met=False), actual
    return _with_access(result, inputs, device_filter, actual, access)


def _with_access(
    result: Result, inputs: Inputs, device_filter: DeviceFilter, actual: Actual, access: Access
) -> tuple[Result, Actual]:
    if access == result.seen.access:
        return result, actual
    seen = result.seen._replace(access=access)
    if access.released == result.seen.access.released:
        return evidence.saved(result._replace(seen=seen), device_filter), actual
    kept_again = result.seen.access.released.keys() - access.released.keys()
    result = evidence.saved(evidence.decided(result, inputs, seen), device_filter)
    note_unlisted(device_filter.ledger, kept_again - (access.allowed or set()))
    _forget_removed_grants(device_filter.ledger, access, actual)
    return result, device_filter.read(result.expectation.goal)


def _look(
    container: Container, result: Result, inputs: Inputs, ledger: Ledger, actual: Actual
) -> losses.Look:
    description, expectation, node = inputs.description, result.expectation, inputs.node
    init = description.init if expectation.goal.needed else None
    return losses.Look(
        container,
        expectation.entitlement,
        node.inventory,
        actual,
        ledger.latest(),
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


def _forget_removed_grants(ledger: Ledger, access: Access, actual: Actual) -> None:
    """A later rule with the numbers of a grant that someone has removed is theirs, and not ours."""
    record, closed = ledger.latest(), access.released.keys() - (access.allowed or set())
    # On v2 it is systemd's program that denies such a device, so the unit no longer has our entry.
    unlisted = {n for n in closed if access.released[n] == Cause.CLOSED and not actual.has_list}
    for field, grants, numbers in (("filter", record.filter, closed), ("unit", record.unit, unlisted)):
        if gone := {grant for grant in grants if grant.number in numbers}:
            ledger.change_grants(field, {}, gone)


def with_search_for_new_nodes(result: Result) -> Result:
    """Asks for a look at the container's nodes, if a device's rule has come or gone or its major is new."""
    access, moved = result.seen.access, result.expectation.entitlement.moved
    sought = {(number, number in (access.allowed or ())) for number in access.added}
    sought.update((device.pair, True) for device in moved)
    if sought == result.sought:
        return result
    is_due = result.needs_description or not sought <= result.sought
    return result._replace(sought=frozenset(sought), needs_description=is_due)


def with_node_search(result: Result) -> Result:
    """A wipe takes the rules of added devices too. Their nodes now decide which of them come back."""
    access = result.seen.access
    return result._replace(needs_description=True) if access.added or access.made else result


def after_repair(
    result: Result, device_filter: DeviceFilter, actual: Actual, written: Sequence[Device]
) -> Result:
    known, expectation = result.seen.access, result.expectation
    assert expectation.container
    access = losses.after_repair(known, expectation.entitlement, expectation.container.spec, actual, written)
    result = with_node_search(result)
    if access is known:
        return result
    return evidence.saved(result._replace(seen=result.seen._replace(access=access)), device_filter)


def was_rewritten(
    known: Access, result: Result, actual: Actual, device_filter: DeviceFilter, writes: Writes
) -> bool:
    """Whether a loss shows that the container would lose its GPUs again. `known` is from the look before."""
    # A runtime starts a container with its devices, but a configured cgroup may never have had them.
    is_since_start = not result.good_at and bool(result.inputs and result.inputs.description.init)
    gpus = (device for device in result.expectation.goal.needed if device.driver == Driver.GPU)
    had = [device for device in gpus if is_since_start or device.pair in (known.allowed or ())]
    lost = {d.pair for d in had if not (actual.allows(d.request) or actual.beyond_reach(d))}
    # On v1 systemd denies everything for a moment, even if the unit lists the devices.
    is_listed = actual.has_list and lost <= (device_filter.ledger.latest().listed or set())
    return bool(lost) and not (is_listed and losses.is_rewritten(actual, after_rewrite=writes.to_list))


def note_unlisted(ledger: Ledger, kept_again: Set[Number]) -> None:
    """The unit lacks these until we add them, so a rewrite that takes them meanwhile is a wipe."""
    record = ledger.latest()
    if kept_again and record.listed is not None:
        ledger.update(unlisted=record.unlisted | kept_again)


def note_unit(state: ContainerState, policy: Policy, device_filter: DeviceFilter) -> bool:
    """Records what the unit lists, which its next rewrite leaves. Returns whether that shows a decision."""
    goal, ledger, expectation = state.goal, device_filter.ledger, state.result.expectation
    if not (expectation.is_judged and expectation.container and policy.unit.filters):
        return False
    record, omitted = ledger.read(), policy.omits(goal.needed)
    access, unlisted = record.access, frozenset(device.pair for device in omitted)
    listed = frozenset(device.pair for device in goal.needed) - unlisted
    unlisted |= record.unlisted - listed  # a command may have just undone a release
    if (listed, unlisted) == (record.listed, record.unlisted):
        return False
    try:
        actual = device_filter.read(goal)
    except HiddenError:
        return False
    if actual.has_list and not expectation.entitlement.is_standing_order:
        access = losses.by_unit(record, expectation.container, goal.needed, listed)
    # A device that is closed already may have just been taken from the unit on purpose.
    closed = {device.pair for device in omitted if not actual.allows(device.request)} - record.unlisted
    unlisted = unlisted.difference(closed, access.released)
    if ledger.read().access is record.access:  # or a command has just written
        ledger.update(listed=listed, unlisted=unlisted, access=access)
    return access is not record.access
