"""Checks and repairs one container: gathers evidence, plans the writes, makes them and reads them back.

It uses only memory and the kernel, and changes no state of ours, so it may run in any thread. A dry run takes
the same path and skips the writes.
"""

import errno
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import inf
from typing import NamedTuple

from reconciler.base import clock
from reconciler.base.errors import UnreadableError, reason
from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.recordstore import RecordStore, Repair, RepairNotes
from reconciler.cgroup.v2 import HiddenError
from reconciler.core.devices import Device
from reconciler.core.filters import ActualFilter, DesiredFilter, ProgramLoad, RuleSet, Write
from reconciler.core.findings import Code, Finding
from reconciler.core.status import State, Status
from reconciler.entitlement import drift
from reconciler.reconcile import judging
from reconciler.reconcile.evidence import decided, follows_owners_rules, gathered, saved, with_owners_rules
from reconciler.reconcile.state import Check, Inputs
from reconciler.reconcile.updates import NotNowError, StuckUpdateError, UpdateGuard

# How many times we plan a repair if the cgroup's owner keeps changing the rules meanwhile.
ATTEMPTS = 4
MANY_DEVICES = 48


class Conditions(NamedTuple):
    """The conditions under which one check runs."""

    write: bool
    is_watched: bool  # the cgroup is watched, so we would notice another writer on cgroup v1
    is_shared: bool  # other workloads run in or below the cgroup
    is_current: Callable[[], bool]  # the last check before a write
    sweep: int
    guard: UpdateGuard | None
    writes: judging.Writes
    is_incident: bool  # false if an operator has asked for the devices back
    may_record: bool


class Outcome(NamedTuple):
    """What happened in one check. Unlike a `Check`, it is passed on once and not kept."""

    lost: bool = False  # devices went missing since the last check
    tried: bool = False  # a repair was attempted
    overtaken: bool = False  # the repair was undone before it could be read back
    unsettled: bool = False  # check again soon
    seconds: float = 0.0  # how long it took, read-back included
    # The remaining fields are for the incident history. Times are from time.monotonic.
    read_at: float | None = None  # None if the filter was not compared with the desired filter
    denied: tuple[Device, ...] = ()  # before any repair
    programs: tuple[ProgramLoad, ...] = ()  # before any repair, and only if the filter has changed
    touched_at: float | None = None  # the first event that could mean a loss
    was_written: bool = False  # something wrote to its cgroup v1 device list
    refilled_at: float = -inf  # when that list was last emptied and filled again
    repaired_by_another: Repair | None = None  # another daemon or `once` has ended the loss that we knew of


def reconcile(
    inputs: Inputs, check: Check, conditions: Conditions, device_filter: DeviceFilter
) -> tuple[Check, Outcome]:
    """`check` comes from the previous check. Raises GoneError."""
    started, notes, noted_at = time.monotonic(), device_filter.store.repairs, 0.0
    try:
        # Gather the evidence, and decide what the container should have.
        check = saved(gathered(check, inputs, device_filter.store, device_filter), device_filter.store)
        before = device_filter.read(check.entitlement.desired)
        if check.entitlement.awaits:
            return _with_bookkeeping(check._replace(unfinished=None), before, device_filter), Outcome()
        is_unchanged = check.is_met and before.fingerprint == check.fingerprint
        if is_unchanged and (conditions.writes.is_rewrite or not judging.may_be_unmounted(check, inputs)):
            return _with_bookkeeping(check, before, device_filter, is_good=True), Outcome(read_at=started)
        known = check.evidence.access
        if follows_owners_rules(inputs, check.entitlement):
            check, before = _with_owners_rules(check, inputs, device_filter, before)
        check, before = judging.with_decisions(
            check, inputs, device_filter, before, conditions.writes, conditions.guard
        )
        if check.unfinished:
            return _with_bookkeeping(check, before, device_filter), Outcome(unsettled=True)
        if conditions.write and not conditions.is_watched:
            check = _with_bookkeeping(check, before, device_filter)
            if check.is_watched:
                # The caller must set up the watch first, and then check again.
                return check._replace(has_work=bool(before.plan())), Outcome(unsettled=True)

        # Plan the repair, make it, and read the filter back.
        after, failure, plan = before, None, before.plan()
        if plan and conditions.is_shared:
            failure = Code.SHARED_CGROUP(
                "the container shares its cgroup with other workloads, so its device rules are not changed"
            )
        elif plan and conditions.write:
            noted_at = _begin_note(check, before, notes) if conditions.is_incident else 0
            if not (written := _write(device_filter, check.entitlement.desired, plan, conditions)):
                if noted_at:
                    notes.abandon()
                return judging.with_node_search(check), Outcome(unsettled=True)
            after, failure = written

        check = judging.with_search_for_new_nodes(check)
        was_missing = bool(check.status and check.status.missing)
        check, outcome = _judged(
            check, before, after, failure, write=conditions.write, sweep=conditions.sweep
        )
        if inputs.cgroup.user:
            check, outcome = _for_rootless(check, outcome, inputs, device_filter.store, conditions)
        if outcome.lost or after is not before:
            restored = outcome.denied if after is not before and not failure else ()
            check = judging.after_repair(check, device_filter, after, restored)
        if outcome.lost and judging.was_rewritten(known, check, before, device_filter, conditions.writes):
            check = check._replace(losses=check.losses + 1)
    except HiddenError as error:
        return _probed(inputs, check, device_filter, error), Outcome()
    except (UnreadableError, OSError) as error:
        return unreadable(inputs, check, error), Outcome()

    status = check.status or Status()
    if noted_at:
        _end_note(noted_at, check, outcome, notes)
    elif was_missing and not status.missing and (last := notes.last()):
        outcome = outcome._replace(repaired_by_another=last if last.at > check.good_at else None)
    check = _with_bookkeeping(check, after, device_filter, is_good=status.was_read and not status.missing)
    is_met = status.state == State.OK and not (plan or outcome.unsettled)
    check = check._replace(is_met=is_met, has_work=bool(plan) or outcome.lost)
    return check, outcome._replace(seconds=time.monotonic() - started, read_at=started)


def _with_owners_rules(
    check: Check, inputs: Inputs, device_filter: DeviceFilter, actual: ActualFilter
) -> tuple[Check, ActualFilter]:
    """Reads until the desired filter and the filter are consistent.

    Otherwise a GPU that the owner detached between two reads would look like a loss.
    """
    for _ in range(ATTEMPTS):
        evidence = with_owners_rules(check.evidence, inputs, device_filter.store, actual)
        if evidence is check.evidence:
            return check, actual
        check = decided(check, inputs, evidence)
        actual = device_filter.read(check.entitlement.desired)
        if not follows_owners_rules(inputs, check.entitlement):
            return check, actual
    raise UnreadableError("the cgroup's device rules change faster than they can be read")


def _begin_note(check: Check, before: ActualFilter, notes: RepairNotes) -> float:
    """Returns the note's time, or 0 if no device is about to be restored."""
    for device in check.entitlement.desired.needed:
        if not before.allows(device.request):
            notes.begin(at := clock.since_boot(), check.good_at, check.has_unit_grants)
            return at
    return 0


def _end_note(at: float, check: Check, outcome: Outcome, notes: RepairNotes) -> None:
    if check.status and check.status.missing:
        notes.abandon()  # the outage goes on, so whoever comes next sees it without a note
    else:
        devices = [device.pair for device in outcome.denied]
        notes.finish(Repair(at, check.good_at, check.has_unit_grants, devices, outcome.programs))


def _write(
    device_filter: DeviceFilter, desired: DesiredFilter, plan: Sequence[Write], conditions: Conditions
) -> tuple[ActualFilter, Finding | None] | None:
    """Like `_carry_out`, but returns None if the plan is outdated or a runc update is under way."""
    if not (guard := conditions.guard):
        return _carry_out(device_filter, desired, plan) if conditions.is_current() else None

    @contextmanager
    def locked() -> Iterator[None]:
        with guard.locked():
            if not conditions.is_current():  # after the guard, which may take milliseconds
                raise NotNowError
            yield

    try:
        return _carry_out(device_filter, desired, plan, locked)
    except StuckUpdateError as error:
        return device_filter.read(desired), Code.REPAIR_FAILED(
            str(error), "End that process, or upgrade runc."
        )
    except NotNowError:
        return None


def _carry_out(
    device_filter: DeviceFilter,
    desired: DesiredFilter,
    steps: Iterable[Write],
    locked: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> tuple[ActualFilter, Finding | None]:
    """Makes the writes. Returns the filter as read back, and a finding if a write failed."""
    for _ in range(ATTEMPTS):
        with locked():
            failed = _first_failure(steps)
        actual = device_filter.read(desired)
        if not failed:
            break
        step, error = failed
        # ENOENT means only that the owner changed the cgroup first, so we plan again.
        if error.errno != errno.ENOENT:
            return actual, Code.REPAIR_FAILED(f"cannot {step.summary}: {reason(error)}")
        steps = actual.plan()
    return actual, None


def _first_failure(steps: Iterable[Write]) -> tuple[Write, OSError] | None:
    for step in steps:
        try:
            step.run()
        except OSError as error:
            return step, error
    return None


def _judged(
    check: Check,
    before: ActualFilter,
    after: ActualFilter,
    failure: Finding | None,
    *,
    write: bool,
    sweep: int,
) -> tuple[Check, Outcome]:
    """Determines the container's state from its filter before and after the repair."""
    entitlement, desired = check.entitlement, check.entitlement.desired
    previous = check.status or Status()
    lost = before.denials(desired.needed)
    has_changed = after.fingerprint != check.fingerprint
    # The owner may have written again before our read-back. Only the same result twice is a failure.
    may_be_overtaken = (
        after is not before and lost and not failure and (has_changed or not previous.is_denied)
    )
    overtaken = bool(may_be_overtaken and after.denials(desired.needed) and after.plan())
    tried = write and not overtaken
    # A container counts as repaired until the next sweep.
    restored = previous.restored if sweep == check.sweep else ()
    status = drift.compare(desired, after, lost=[*lost, *restored], tried=tried, failure=failure)
    status = drift.qualified(status, entitlement, entitlement.ignored)
    is_new_loss = bool(lost) and not previous.is_denied
    check = check._replace(
        status=status,
        fingerprint=after.fingerprint,
        revision=check.revision + (has_changed or after is not before),
        sweep=sweep,
    )
    unsettled = after.unsettled or overtaken
    denied = tuple(lost)
    programs = before.program_loads(denied)
    return check, Outcome(
        is_new_loss, tried and bool(lost), overtaken, unsettled, denied=denied, programs=programs
    )


def _for_rootless(
    check: Check, outcome: Outcome, inputs: Inputs, store: RecordStore, conditions: Conditions
) -> tuple[Check, Outcome]:
    """It may start without its devices, so it has lost them only if it was once seen with them."""
    status, started = check.status or Status(), inputs.description.created
    if status.state == State.OK:
        if check.entitlement.desired.needed and conditions.may_record:
            store.note_worked(started)
    elif status.was_read and not (check.good_at or store.has_worked(started)):
        return check._replace(status=drift.never_had(status)), Outcome()
    return check, outcome


def unreadable(inputs: Inputs, check: Check, error: Exception) -> Check:
    """The result for a container whose filter cannot be opened or understood."""
    check = decided(check._replace(unfinished=None), inputs, check.evidence)
    entitlement = check.entitlement
    if entitlement.awaits:
        return check
    # A container that should have no device cannot be missing one.
    can_miss = (
        entitlement.source or inputs.cgroup.rule or (inputs.cgroup.manager and inputs.node.inventory.loaded)
    )
    status = Status(findings=(Code.UNREADABLE_FILTER(reason(error)),)) if can_miss else Status(State.OK)
    return check._replace(status=drift.qualified(status, entitlement, entitlement.ignored), is_met=False)


def _probed(inputs: Inputs, check: Check, device_filter: DeviceFilter, error: HiddenError) -> Check:
    """The result for a container whose programs are hidden. Only the kernel's verdicts are known."""
    check = gathered(check, inputs, device_filter.store, None)
    check = unreadable(inputs, check, error)._replace(is_large=True)
    desired, entitlement = check.entitlement.desired, check.entitlement
    candidates = {*desired.needed, *entitlement.unproven}
    if not candidates or check.entitlement.awaits or check.entitlement.ignored:
        return check
    try:
        denied = device_filter.probe(desired, candidates.union(desired.gpus))
    except (UnreadableError, OSError):
        return check
    if check.evidence.rules is None:
        # A device that opens has a rule, even if we cannot see it.
        rules = RuleSet(frozenset(device.pair for device in candidates - denied))
        check = decided(check, inputs, check.evidence._replace(rules=(rules,)))
    check, entitlement = saved(check, device_filter.store), check.entitlement
    status = drift.by_probe(entitlement.desired, denied, Code.UNREADABLE_FILTER(reason(error)))
    return check._replace(status=drift.qualified(status, entitlement, entitlement.ignored))


def _with_bookkeeping(
    check: Check, actual: ActualFilter, device_filter: DeviceFilter, *, is_good: bool = False
) -> Check:
    """Notes which of our grants are on the cgroup, and whether its filter is slow to read."""
    cache = device_filter.store.cache
    return check._replace(
        has_copies=actual.has_copies,
        has_listed_grants=bool(cache.record.filter),
        has_unit_grants=bool(cache.record.unit),
        record_error=cache.error,
        good_at=clock.since_boot() if is_good else check.good_at,
        child_cgroups=actual.child_cgroups,
        is_large=actual.is_large or len(check.entitlement.desired.needed) > MANY_DEVICES,
    )
