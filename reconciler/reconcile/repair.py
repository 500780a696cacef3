"""Carries out a plan, reads the filter back, and says what came of it."""

import errno
from typing import NamedTuple

from reconciler.base.errors import reason
from reconciler.cgroup.filter import Actual, DeviceFilter
from reconciler.core import drift
from reconciler.core.findings import Code, Finding
from reconciler.core.goal import Goal, Step
from reconciler.core.model import Status
from reconciler.reconcile.tracked import Tracked

# How often a plan is made again when the owner changed the programs under it.
ATTEMPTS = 4


class Outcome(NamedTuple):
    lost: bool = False  # devices went missing since the last look
    tried: bool = False  # a repair was attempted
    overtaken: bool = False  # or was undone before it could be read back
    unsettled: bool = False  # look again soon
    has_work: bool = False  # there was something to repair or to tidy
    seconds: float = 0.0  # how long it took, read-back included


def carry_out(device_filter: DeviceFilter, goal: Goal, steps: list[Step]) -> tuple[Actual, Finding | None]:
    """Returns the filter as read back."""
    for _ in range(ATTEMPTS):
        try:
            for step in steps:
                step.run()
        except OSError as error:
            actual = device_filter.read(goal)
            # ENOENT says only that the owner got there first.
            if error.errno != errno.ENOENT:
                return actual, Code.REPAIR_FAILED(f"cannot {step.summary}: {reason(error)}")
            steps = actual.plan()
        else:
            return device_filter.read(goal), None
    return actual, None


def record(
    tracked: Tracked, before: Actual, after: Actual, failure: Finding | None, *, write: bool
) -> Outcome:
    goal, previous = tracked.goal, tracked.status or Status()
    lost = before.denials(goal.needed)
    # The owner may have written again before our read-back. Only the same result twice is a failure.
    is_repeat = previous.missing and after.fingerprint == tracked.fingerprint
    is_open = after is not before and lost and not failure and not is_repeat
    overtaken = bool(is_open and after.denials(goal.needed) and after.plan())
    tried = write and not overtaken
    tracked.status = drift.compare(
        goal, after, lost=[*lost, *previous.restored], tried=tried, failure=failure
    )
    tracked.risk_is_stale |= after is not before or after.fingerprint != tracked.fingerprint
    tracked.fingerprint = after.fingerprint
    is_new = bool(lost) and not previous.missing
    tracked.losses += is_new and previous.was_read
    return Outcome(is_new, tried and bool(lost), overtaken, unsettled=after.unsettled or overtaken)
