"""Compares a container's expected devices with what its filter allows, and derives its state."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import replace

from reconciler.base.text import first_of
from reconciler.core.devices import CHAR, OTHER_MAJOR, OTHER_MINOR, Device, Grant, Request
from reconciler.core.filters import ActualFilter, DesiredFilter
from reconciler.core.findings import Code, Finding
from reconciler.core.nodes import OPEN_ANY_GPU
from reconciler.core.status import State, Status
from reconciler.entitlement.model import Entitlement

MAX_NAMED = 32  # a container that manages MIG has hundreds of devices

# Only a wildcard allows this.
_ANY_DEVICE = Request(CHAR, OTHER_MAJOR, OTHER_MINOR)

_STALE = "the container's device node, which has an old major number"
_HIDDEN = "a device program that the kernel does not show"
_NOT_ALLOCATED = (
    "These GPUs are not in the kubelet's allocation, so the pod got them in another way. The "
    "reconciler removes only the access that it granted, so recreate the pod."
)


def compare(
    desired: DesiredFilter,
    actual: ActualFilter,
    *,
    lost: Iterable[Device],
    tried: bool,
    failure: Finding | None,
) -> Status:
    """`lost` lists the devices that were missing before a repair. `tried` says that a repair was allowed."""
    denied = actual.denials(desired.needed)
    missing = dict.fromkeys(desired.stale, _STALE) | denied
    lost = set(lost)
    restored = tuple(device for device in desired.needed if device in lost and device not in missing)
    excess = tuple(gpu for gpu in desired.unexpected_gpus if actual.allows(gpu.request))

    findings = []
    if unreachable := [device for device in denied if actual.beyond_reach(device)]:
        deniers = dict.fromkeys(missing[device] for device in unreachable)
        denials = (f"{names(d for d in unreachable if missing[d] == by)}: {by}" for by in deniers)
        findings.append(Code.PARENT_DENIES("; ".join(denials)))
    if failure:
        findings.append(failure)
    elif len(denied) > len(unreachable):
        code, verb = (Code.REPAIR_FAILED, "is still denied") if tried else (Code.DRIFT, "cannot open")
        findings.append(code(f"the container {verb} {names(denied)}"))
    if restored and not desired.stale:
        message = (
            "the container's GPUs are back; any process that started without them has failed or fallen "
            "back to the CPU"
        )
        findings.append(Code.RESTART_APPLICATION(message))
    outlived = sorted(actual.outlived())
    if excess:
        hint = _excess_hint(desired, actual, excess, outlived)
        findings.append(Code.EXCESS_ACCESS(f"the container can open {unexpected(excess)}", hint))
    if outlived:
        rules = ", ".join(f"`{grant.rule}`" for grant in outlived[:MAX_NAMED])
        findings.append(
            Code.STALE_GRANT(
                f"the container's device rules still include {rules}, which the reconciler added and which "
                "no longer applies"
            )
        )

    if missing:
        state = State.DRIFTED if denied and not tried else State.FAILED
    else:
        state = State.REPAIRED if restored else State.OK
    status = Status(state, missing, restored, excess, tuple(findings), is_denied=bool(denied))
    return _in_part(status, actual.doubts) if actual.doubts else status


def by_probe(desired: DesiredFilter, denied: Set[Device], unreadable: Finding) -> Status:
    """The status of a container whose filter we cannot read or repair, from the kernel's verdicts."""
    missing = dict.fromkeys(desired.stale, _STALE) | {d: _HIDDEN for d in desired.needed if d in denied}
    excess = tuple(gpu for gpu in desired.unexpected_gpus if gpu not in denied)
    findings = [Code.EXCESS_ACCESS(f"the container can open {unexpected(excess)}")] if excess else []
    if not missing:
        return Status(State.OK, excess=excess, findings=tuple(findings))
    findings.append(
        unreadable._replace(message=f"the container cannot open {names(missing)}: {unreadable.message}")
    )
    return Status(State.UNKNOWN, missing, excess=excess, findings=tuple(findings), is_partial=True)


def never_had(status: Status) -> Status:
    """For a rootless container that we have never seen with its devices. It has lost nothing."""
    return Status(
        State.IGNORED, findings=tuple(each._replace(severity="warning") for each in status.findings)
    )


def _excess_hint(
    desired: DesiredFilter, actual: ActualFilter, excess: Sequence[Device], outlived: Sequence[Grant]
) -> str:
    if actual.allows(_ANY_DEVICE):
        return (
            "The container may open every device, as privileged containers can. Restrict the container, or "
            "list it in `exclude`."
        )
    if all(any(grant.rule.covers(gpu.request) for grant in outlived) for gpu in excess):
        return (
            "A rule that the reconciler added allows this access, and no longer applies. See the "
            "stale-grant finding."
        )
    if desired.whole_major and desired.needed and actual.allows(OPEN_ANY_GPU):
        return (
            'With grant = "major", a repair allows every GPU. Set grant = "exact", and the reconciler '
            "narrows its rules again."
        )
    return Code.EXCESS_ACCESS.hint


def qualified(status: Status, entitlement: Entitlement, ignored: str) -> Status:
    """Adjusts a status for a container that is ignored, or whose expected devices are uncertain."""
    if ignored and not status.excess:
        stale = (finding for finding in status.findings if finding.code == Code.STALE_GRANT.code)
        return Status(State.IGNORED, findings=tuple(stale))
    if entitlement.doubt:
        return Status(findings=(entitlement.doubt,))
    if status.excess and entitlement.source == "checkpoint":
        findings = (
            each._replace(hint=_NOT_ALLOCATED) if each.hint == Code.EXCESS_ACCESS.hint else each
            for each in status.findings
        )
        status = replace(status, findings=tuple(findings))
    if closed := [gpu for gpu in entitlement.unallocated if gpu not in status.excess]:
        message = (
            f"{names(closed)} was put in the container, but is not kept: the kubelet did not allocate it"
        )
        status = replace(status, findings=(*status.findings, Code.NOT_ALLOCATED(message)))
    doubts = [doubt for doubt in entitlement.partial_doubts if doubt not in status.findings]
    has_no_gpu_left = entitlement.has_only_unallocated_gpus and not status.excess
    return _in_part(status, doubts) if doubts or has_no_gpu_left else status


def _in_part(status: Status, doubts: Sequence[Finding]) -> Status:
    """With some devices in doubt, a container is never called ok or repaired."""
    state = status.state if status.missing else State.UNKNOWN
    return replace(status, state=state, findings=(*status.findings, *doubts), is_partial=status.was_read)


def unexpected(devices: Sequence[Device]) -> str:
    verb = "is" if len(devices) == 1 else "are"
    return f"{names(devices)}, which {verb} not among the container's expected devices"


def names(devices: Iterable[Device]) -> str:
    return first_of([f"{device.path} ({device.number})" for device in devices], MAX_NAMED)
