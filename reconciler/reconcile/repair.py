"""Checks and repairs one container: gathers evidence, plans the writes, makes them and reads them back.

It uses only memory and the kernel, and changes no state of ours, so it may run in any thread. A dry run takes
the same path and skips the writes.
"""

import errno
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from reconciler.base import clock
from reconciler.base.errors import UnreadableError, reason
from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.ledger import Ledger
from reconciler.cgroup.repairnotes import Repair, RepairNotes
from reconciler.cgroup.v2 import HiddenError
from reconciler.core import drift
from reconciler.core.actual import Actual, ProgramLoad, Write
from reconciler.core.devices import Device
from reconciler.core.evidence import RuleSet
from reconciler.core.findings import Code, Finding
from reconciler.core.goal import Goal
from reconciler.core.model import State, Status
from reconciler.reconcile import evidence, judging
from reconciler.reconcile.state import Inputs, Result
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
    guard: UpdateGuard | None = None
    writes: judging.Writes = judging.NO_WRITES
    is_incident: bool = True  # false if an operator has asked for the devices back
    may_record: bool = False


class Outcome(NamedTuple):
    lost: bool = False  # devices went missing since the last check
    tried: bool = False  # a repair was attempted
    overtaken: bool = False  # the repair was undone before it could be read back
    unsettled: bool = False  # check again soon
    has_work: bool = False  # there was something to repair or to clean up
    seconds: float = 0.0  # how long it took, read-back included
    # The remaining fields are for the incident history. Times are from time.monotonic.
    read_at: float | None = None  # None if the filter was not compared with the goal
    denied: tuple[Device, ...] = ()  # before any repair
    programs: tuple[ProgramLoad, ...] = ()  # before any repair, and only if the filter has changed
    touched_at: float | None = None  # the first event that could mean a loss
    was_written: bool = False  # something wrote to its cgroup v1 device list
    repaired_by_another: Repair | None = None  # another daemon or `once` has ended the loss that we knew of


def reconcile(
    inputs: Inputs, result: Result, device_filter: DeviceFilter, conditions: Conditions
) -> tuple[Result, Outcome]:
    """`result` comes from the previous check. Raises GoneError."""
    started, notes, noted_at = time.monotonic(), device_filter.ledger.repairs, 0.0
    try:
        # Gather the evidence, and decide what the container should have.
        seen = evidence.with_stored(result.seen, inputs, device_filter.ledger)
        result = evidence.decided(result, inputs, evidence.with_rules(seen, inputs, device_filter))
        result = evidence.saved(result, device_filter)
        before = device_filter.read(result.expectation.goal)
        if result.expectation.awaits:
            return _with_bookkeeping(result._replace(unfinished=None), before, device_filter), Outcome()
        is_unchanged = result.is_met and before.fingerprint == result.fingerprint
        if is_unchanged and (conditions.writes.is_rewrite or not judging.may_be_unmounted(result, inputs)):
            return _with_bookkeeping(result, before, device_filter, is_good=True), Outcome(read_at=started)
        known = result.seen.access
        if evidence.follows_owners_rules(inputs, result.expectation):
            result, before = _with_owners_rules(result, inputs, device_filter, before)
        result, before = judging.with_decisions(
            result, inputs, device_filter, before, conditions.writes, conditions.guard
        )
        if result.unfinished:
            return _with_bookkeeping(result, before, device_filter), Outcome(unsettled=True)
        if conditions.write and not conditions.is_watched:
            result = _with_bookkeeping(result, before, device_filter)
            if result.is_watched:
                # The caller must set up the watch first, and then check again.
                return result, Outcome(unsettled=True, has_work=bool(before.plan()))

        # Plan the repair, make it, and read the filter back.
        after, failure, plan = before, None, before.plan()
        if plan and conditions.is_shared:
            failure = Code.SHARED_CGROUP(
                "the container shares its cgroup with other workloads, so its device rules are not changed"
            )
        elif plan and conditions.write:
            noted_at = _begin_note(result, before, notes) if conditions.is_incident else 0
            if not (written := _write(device_filter, result.expectation.goal, plan, conditions)):
                if noted_at:
                    notes.abandon()
                return judging.with_node_search(result), Outcome(unsettled=True)
            after, failure = written

        result = judging.with_search_for_new_nodes(result)
        was_missing = bool(result.status and result.status.missing)
        result, outcome = judged(
            result, before, after, failure, write=conditions.write, sweep=conditions.sweep
        )
        if inputs.site.user:
            result, outcome = _for_rootless(result, outcome, inputs, device_filter.ledger, conditions)
        if outcome.lost or after is not before:
            restored = outcome.denied if after is not before and not failure else ()
            result = judging.after_repair(result, device_filter, after, restored)
        if outcome.lost and judging.was_rewritten(known, result, before, device_filter, conditions.writes):
            result = result._replace(losses=result.losses + 1)
    except HiddenError as error:
        return probed(inputs, result, device_filter, error), Outcome()
    except (UnreadableError, OSError) as error:
        return unreadable(inputs, result, error), Outcome()

    status = result.status or Status()
    if noted_at:
        _end_note(noted_at, result, outcome, notes)
    elif was_missing and not status.missing and (last := notes.last()):
        outcome = outcome._replace(repaired_by_another=last if last.at > result.good_at else None)
    result = _with_bookkeeping(result, after, device_filter, is_good=status.was_read and not status.missing)
    result = result._replace(is_met=status.state == State.OK and not (plan or outcome.unsettled))
    return result, outcome._replace(
        seconds=time.monotonic() - started, has_work=bool(plan) or outcome.lost, read_at=started
    )


def _with_owners_rules(
    result: Result, inputs: Inputs, device_filter: DeviceFilter, actual: Actual
) -> tuple[Result, Actual]:
    """Reads until the goal and the filter are consistent.

    Otherwise a GPU that the owner detached between two reads would look like a loss.
    """
    for _ in range(ATTEMPTS):
        seen = evidence.with_owners_rules(result.seen, inputs, device_filter, actual)
        if seen is result.seen:
            return result, actual
        result = evidence.decided(result, inputs, seen)
        actual = device_filter.read(result.expectation.goal)
        if not evidence.follows_owners_rules(inputs, result.expectation):
            return result, actual
    raise UnreadableError("the cgroup's device rules change faster than they can be read")


def _begin_note(result: Result, before: Actual, notes: RepairNotes) -> float:
    """Returns the note's time, or 0 if no device is about to be restored."""
    for device in result.expectation.goal.needed:
        if not before.allows(device.request):
            notes.begin(at := clock.since_boot(), result.good_at, result.has_unit_grants)
            return at
    return 0


def _end_note(at: float, result: Result, outcome: Outcome, notes: RepairNotes) -> None:
    if result.status and result.status.missing:
        notes.abandon()  # the outage goes on, so whoever comes next sees it without a note
    else:
        devices = [device.pair for device in outcome.denied]
        notes.finish(Repair(at, result.good_at, result.has_unit_grants, devices, outcome.programs))


def _write(
    device_filter: DeviceFilter, goal: Goal, plan: Sequence[Write], conditions: Conditions
) -> tuple[Actual, Finding | None] | None:
    """Like `carry_out`, but returns None if the plan is outdated or a runc update is under way."""
    if not (guard := conditions.guard):
        return carry_out(device_filter, goal, plan) if conditions.is_current() else None

    @contextmanager
    def locked() -> Iterator[None]:
        with guard.locked():
            if not conditions.is_current():  # after the guard, which may take milliseconds
                raise NotNowError
            yield

    try:
        return carry_out(device_filter, goal, plan, locked)
    except StuckUpdateError as error:
        return device_filter.read(goal), Code.REPAIR_FAILED(str(error), "End that process, or upgrade runc.")
    except NotNowError:
        return None


def carry_out(
    device_filter: DeviceFilter,
    goal: Goal,
    steps: Iterable[Write],
    locked: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> tuple[Actual, Finding | None]:
    """Makes the writes. Returns the filter as read back, and a finding if a write failed."""
    for _ in range(ATTEMPTS):
        with locked():
            failed = _first_failure(steps)
        actual = device_filter.read(goal)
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


def judged(
    result: Result, before: Actual, after: Actual, failure: Finding | None, *, write: bool, sweep: int
) -> tuple[Result, Outcome]:
    """Determines the container's state from its filter before and after the repair."""
    expectation, goal = result.expectation, result.expectation.goal
    previous = result.status or Status()
    lost = before.denials(goal.needed)
    has_changed = after.fingerprint != result.fingerprint
    # The owner may have written again before our read-back. Only the same result twice is a failure.
    may_be_overtaken = (
        after is not before and lost and not failure and (has_changed or not previous.is_denied)
    )
    overtaken = bool(may_be_overtaken and after.denials(goal.needed) and after.plan())
    tried = write and not overtaken
    # A container counts as repaired until the next sweep.
    restored = previous.restored if sweep == result.sweep else ()
    status = drift.compare(goal, after, lost=[*lost, *restored], tried=tried, failure=failure)
    status = drift.qualified(status, expectation.entitlement, expectation.ignored)
    is_new_loss = bool(lost) and not previous.is_denied
    result = result._replace(
        status=status,
        fingerprint=after.fingerprint,
        revision=result.revision + (has_changed or after is not before),
        sweep=sweep,
    )
    unsettled = after.unsettled or overtaken
    denied = tuple(lost)
    programs = before.program_loads(denied)
    return result, Outcome(
        is_new_loss, tried and bool(lost), overtaken, unsettled, denied=denied, programs=programs
    )


def _for_rootless(
    result: Result, outcome: Outcome, inputs: Inputs, ledger: Ledger, conditions: Conditions
) -> tuple[Result, Outcome]:
    """It may start without its devices, so it has lost them only if it was once seen with them."""
    status, started = result.status or Status(), inputs.description.created
    if status.state == State.OK:
        if result.expectation.goal.needed and conditions.may_record:
            ledger.note_worked(started)
    elif status.was_read and not (result.good_at or ledger.has_worked(started)):
        return result._replace(status=drift.never_had(status)), Outcome()
    return result, outcome


def unreadable(inputs: Inputs, result: Result, error: Exception) -> Result:
    """The result for a container whose filter cannot be opened or understood."""
    result = evidence.decided(result._replace(unfinished=None), inputs, result.seen)
    expectation = result.expectation
    if expectation.awaits:
        return result
    # A container that should have no device cannot be missing one.
    can_miss = (
        expectation.entitlement.source
        or inputs.site.rule
        or (inputs.site.manager and inputs.node.inventory.loaded)
    )
    status = Status(findings=(Code.UNREADABLE_FILTER(reason(error)),)) if can_miss else Status(State.OK)
    return result._replace(
        status=drift.qualified(status, expectation.entitlement, expectation.ignored), is_met=False
    )


def probed(inputs: Inputs, result: Result, device_filter: DeviceFilter, error: HiddenError) -> Result:
    """The result for a container whose programs are hidden. Only the kernel's verdicts are known."""
    result = evidence.decided(result, inputs, evidence.with_stored(result.seen, inputs, device_filter.ledger))
    result = unreadable(inputs, result, error)._replace(is_large=True)
    goal, entitlement = result.expectation.goal, result.expectation.entitlement
    candidates = {*goal.needed, *entitlement.unproven}
    if not candidates or result.expectation.awaits or result.expectation.ignored:
        return result
    try:
        denied = device_filter.probe(goal, candidates.union(goal.gpus))
    except (UnreadableError, OSError):
        return result
    if result.seen.rules is None:
        # A device that opens has a rule, even if we cannot see it.
        rules = RuleSet(frozenset(device.pair for device in candidates - denied))
        result = evidence.decided(result, inputs, result.seen._replace(rules=(rules,)))
    result, expectation = evidence.saved(result, device_filter), result.expectation
    status = drift.by_probe(expectation.goal, denied, Code.UNREADABLE_FILTER(reason(error)))
    return result._replace(status=drift.qualified(status, expectation.entitlement, expectation.ignored))


def _with_bookkeeping(
    result: Result, actual: Actual, device_filter: DeviceFilter, *, is_good: bool = False
) -> Result:
    """Notes which of our grants are on the cgroup, and whether its filter is slow to read."""
    memory = device_filter.ledger.memory
    return result._replace(
        has_copies=actual.has_copies,
        has_listed_grants=bool(memory.record.filter),
        has_unit_grants=bool(memory.record.unit),
        record_error=memory.error,
        good_at=clock.since_boot() if is_good else result.good_at,
        child_cgroups=actual.child_cgroups,
        is_large=actual.is_large or len(result.expectation.goal.needed) > MANY_DEVICES,
    )
