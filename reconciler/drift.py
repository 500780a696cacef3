"""Compares expected with actual, and names the state. Pure."""

from collections.abc import Iterable

from reconciler.cgroup.filter import Actual
from reconciler.cgroup.goal import Goal
from reconciler.devices import Device
from reconciler.findings import Code, Finding
from reconciler.model import State, Status


def compare(
    goal: Goal,
    actual: Actual,
    *,
    lost: Iterable[Device] = (),
    tried: bool = False,
    failure: Finding | None = None,
) -> Status:
    """`lost` was missing before a repair. `tried` says that we were free to write."""
    missing = actual.denials(goal.needed)
    restored = tuple(device for device in goal.needed if device in lost and device not in missing)
    others = goal.gpus if goal.reports_excess else ()
    excess = tuple(gpu for gpu in others if gpu not in goal.needed and actual.allows(gpu.request))

    findings = []
    if unreachable := [device for device in missing if actual.beyond_reach(device)]:
        findings.append(Code.PARENT_DENIES(f"{names(unreachable)}: {missing[unreachable[0]]}"))
    if failure:
        findings.append(failure)
    elif len(missing) > len(unreachable):
        code, verb = (Code.REPAIR_FAILED, "is still denied") if tried else (Code.DRIFT, "cannot open")
        findings.append(code(f"it {verb} {names(missing)}"))
    if restored:
        message = "its GPUs are back, but a process that started without them failed or fell back to the CPU"
        findings.append(Code.RESTART_APPLICATION(message))
    if excess:
        findings.append(Code.EXCESS_ACCESS(f"it can open {names(excess)}, which it was not given"))

    state = (
        (State.FAILED if tried else State.DRIFTED) if missing else State.REPAIRED if restored else State.OK
    )
    return Status(state, missing, restored, excess, tuple(findings))


def names(devices: Iterable[Device]) -> str:
    return ", ".join(f"{device.path} ({device.number})" for device in devices)
