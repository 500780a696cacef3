"""Names what triggered a loss, from the traces that systemd and runc leave. It does no I/O.

A trace is a journal entry, a unit's drop-in or runc's state file, and has a Unix time. `unknown` is better
than a wrong answer, so a trigger is named only if it left a trace at the right time.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reconciler.base.clock import STEP
from reconciler.incidents.incident import Incident, Trigger, TriggerKind

# How many seconds a reload or a property change can take to reach a container's filter.
RELOAD_TIME = 20.0
CHANGE_TIME = 2.0
RUNC_UPDATE_TIME = 20.0  # how long `runc update` can take on an overloaded node
USUAL_UPDATE_TIME = 1.0
PODMAN_UPDATE_TIME = 10.0  # Podman has yet to start the runtime when it leaves its trace
SLACK = 0.05  # file times lag behind the clock, and we receive an event a moment after it happened


class Reload(NamedTuple):
    at: float  # when it began
    is_reexec: bool = False
    may_name_caller: bool = False
    may_be_deferred: bool = False  # systemd rewrites a filter only when another unit next starts or stops
    since_boot: float | None = None  # the same moment on the boot clock, if the journal has it
    step: float = 0.0  # what has been added to `at`, because the clock was set after the reload


class PropertyChange(NamedTuple):
    at: float
    unit: str
    name: str


class Traces(NamedTuple):
    reloads: Sequence[Reload] = ()
    changes: Sequence[PropertyChange] = ()  # the last change of each property, on the unit and its slices
    saved_at: float | None = None  # when runc last saved its state, as it does after an update
    spec_written_at: float | None = None  # when Podman last wrote the bundle, as it does before an update
    running_runcs: Sequence[float] = ()  # when each runc command began that has not ended, for any container


class Circumstances(NamedTuple):
    """What was known about the container when its loss was found."""

    since: float = 0.0  # seconds since boot; earlier traces belong to its start or an earlier rewrite
    is_timed: bool = False  # `lost_at` is the time of a rewrite, and not merely when we looked
    by_systemd: bool = False  # as far as we can tell, systemd wrote the rules that deny the devices
    has_program: bool = False  # `by_systemd` comes from a v2 program, and not only from the cgroup's name
    is_old_runc: bool = False  # its runc rewrites the device rules on every update
    was_protected: bool = False  # its unit listed its devices
    no_trigger: str = ""  # if set, why the devices may be missing without any rewrite


class Verdict(NamedTuple):
    trigger: Trigger
    lost_by: float | None = None  # the Unix time by which the loss had begun
    reload: Reload | None = None
    awaits_runc: bool = False  # the answer will be known once a running runc has ended


class _Candidate(NamedTuple):
    at: float
    longest_delay: float
    verdict: Verdict

    def explains(self, moment: float) -> bool:
        return self.at - SLACK <= moment <= self.at + self.longest_delay

    @property
    def is_deferred_reload(self) -> bool:
        return bool(self.verdict.reload and self.verdict.reload.may_be_deferred)


_NO_TRACE = Trigger(detail="no reload, unit change or runtime update is known to explain it")
_SYSTEMD_AGAIN = Trigger(detail="systemd applied the unit's device list again, and left no trace of why")
_CHANGE_OR_UPDATE = Trigger(detail="nothing was watching, and it may have been unit-change or runtime-update")
_SOME_PROPERTY = Trigger(TriggerKind.UNIT_CHANGE, "a property was set on the container's unit")


def by_todays_clock(traces: Traces, booted_at: float, step: float, now: float) -> Traces:
    """Corrects the times of the traces that were left before the clock was set.

    `step` is how far it has been set since the container started. Nothing says on which side of that a file
    was written, so we take the later reading that is not in the future. That is right for a trace that is
    younger than the step is long.
    """

    def corrected(at: float) -> float:
        readings = (at, at + step) if abs(step) > STEP else ()
        return max((each for each in readings if each <= now + SLACK), default=at)

    def of_reload(reload: Reload) -> Reload:
        at = corrected(reload.at) if reload.since_boot is None else booted_at + reload.since_boot
        return reload._replace(at=at, step=at - reload.at) if abs(at - reload.at) > STEP else reload

    return traces._replace(
        reloads=[of_reload(reload) for reload in traces.reloads],
        changes=[change._replace(at=corrected(change.at)) for change in traces.changes],
        saved_at=traces.saved_at and corrected(traces.saved_at),
        spec_written_at=traces.spec_written_at and corrected(traces.spec_written_at),
    )


def earliest_trace(incident: Incident, known: Circumstances) -> float:
    if known.has_program:  # a deferred reload may be of any age
        return incident.booted_at + known.since
    return incident.booted_at + max(known.since, incident.earliest_start - RELOAD_TIME)


def verdict(incident: Incident, known: Circumstances, traces: Traces) -> Verdict:
    if known.no_trigger:
        return Verdict(Trigger(detail=known.no_trigger))
    since, good_at, lost_at = (
        incident.booted_at + moment for moment in (known.since, incident.good_at, incident.lost_at)
    )
    found = (
        *_reloads(traces, known, since, lost_at),
        *_updates(traces, known, since, lost_at, is_exact=incident.is_exact),
    )
    candidates = sorted(found, key=lambda candidate: candidate.at)
    # The latest trace before the loss explains it, since the container kept its devices through the earlier
    # ones. A trace from just after the loss counts only if there is no other.
    timely = [each for each in candidates if known.is_timed and each.explains(lost_at)]
    last = ([each for each in timely if each.at <= lost_at] or timely)[-1:]
    is_overwritten = incident.is_exact and _is_overwritten(traces, known, since, lost_at)
    if not last and known.is_timed and known.has_program and not is_overwritten:
        last = [each for each in candidates if each.is_deferred_reload][-1:]
    if not incident.is_exact:
        candidates = [each for each in candidates if each.at > good_at or each in last]
    if not (last if known.is_timed else candidates):
        if is_overwritten:
            return Verdict(_SOME_PROPERTY)
        return Verdict(_SYSTEMD_AGAIN if known.by_systemd and known.has_program else _NO_TRACE)
    if incident.is_exact or candidates == last:
        return last[0].verdict._replace(lost_by=None)
    kinds = dict.fromkeys(candidate.verdict.trigger.kind for candidate in candidates)
    if len(kinds) > 1:
        return Verdict(Trigger(detail=f"nothing was watching, and it may have been {' or '.join(kinds)}"))
    return candidates[0].verdict  # the first took the devices, and the others changed nothing


def _is_overwritten(traces: Traces, known: Circumstances, since: float, lost_at: float) -> bool:
    """Whether a property change caused the loss, and a second change then overwrote its drop-in.

    We assume so if a property was set just after the loss and runc made no update. DeviceAllow counts only
    in a unit that was already protected, because our own prevention sets it after any first loss.
    """
    own = (c for c in traces.changes if not c.unit.endswith(".slice"))
    later = (c.name for c in own if lost_at < c.at < lost_at + 2 * CHANGE_TIME)
    is_set_again = any(name != "DeviceAllow" or known.was_protected for name in later)
    return is_set_again and known.by_systemd and (traces.saved_at or 0) <= since


def _reloads(traces: Traces, known: Circumstances, since: float, lost_at: float) -> Iterator[_Candidate]:
    for reload in traces.reloads if known.by_systemd else ():
        if since < reload.at <= lost_at:
            lost_by = None if reload.may_be_deferred else reload.at
            yield _Candidate(reload.at, RELOAD_TIME, Verdict(reload_trigger(reload), lost_by, reload))


def _updates(
    traces: Traces, known: Circumstances, since: float, lost_at: float, *, is_exact: bool
) -> Iterator[_Candidate]:
    """With the systemd driver, `runc update` sets the unit's properties and then saves its state file."""
    changes = [change for change in traces.changes if since < change.at <= lost_at + SLACK]
    # An old runc rewrites twice in a few milliseconds, so the file's time can lag behind the first rewrite.
    saved_at = traces.saved_at if traces.saved_at and traces.saved_at > since - SLACK else None
    # If a property was set after the loss, the state file belongs to that update. DeviceAllow is ours.
    later = (c.at for c in traces.changes if c.at > lost_at + SLACK and c.name != "DeviceAllow")
    if saved_at and any(at <= saved_at for at in later):
        saved_at = None
    by_runc = _set_by_runc(changes, saved_at)
    if saved_at and (by_runc or (known.is_old_runc and saved_at <= lost_at + CHANGE_TIME)):
        at = max(change.at for change in by_runc) if by_runc else min(saved_at, lost_at)
        trigger = Trigger(TriggerKind.RUNTIME_UPDATE, "runc updated the container's resources", at)
        if by_runc and not is_exact and saved_at - at > USUAL_UPDATE_TIME:
            # Unless we were watching, a slow update looks like a unit change and then an unrelated update.
            trigger = _CHANGE_OR_UPDATE
        yield _Candidate(at, CHANGE_TIME if by_runc else SLACK, Verdict(trigger, at if by_runc else saved_at))

    written_at = traces.spec_written_at
    if written_at and since < written_at <= lost_at and not by_runc:
        trigger = Trigger(TriggerKind.RUNTIME_UPDATE, "Podman updated the container's resources", written_at)
        yield _Candidate(written_at, PODMAN_UPDATE_TIME, Verdict(trigger, written_at))
        # crun has no state file that would show which of the properties it set for that update.
        changes = [change for change in changes if not 0 <= change.at - written_at <= CHANGE_TIME]

    if others := [change for change in changes if change not in by_runc]:
        last = max(others)
        names = sorted({c.name for c in others if c.unit == last.unit and last.at - c.at < SLACK})
        # A device policy takes effect even where the container's own unit lists its devices.
        if known.by_systemd or any(name.startswith("Device") for name in names):
            unit = last.unit if last.unit.endswith(".slice") else "the container's unit"
            detail = f"{', '.join(names)} was set on {unit}"
            answer = Verdict(Trigger(TriggerKind.UNIT_CHANGE, detail, last.at), last.at)
            if _may_be_unfinished_update(last, traces):
                trigger = Trigger(detail=f"{detail}, perhaps by a runc update that had not finished")
                answer = Verdict(trigger, last.at, awaits_runc=True)
            yield _Candidate(last.at, CHANGE_TIME, answer)


def _set_by_runc(changes: Sequence[PropertyChange], saved_at: float | None) -> list[PropertyChange]:
    """The last changes before runc saved its state. It sets all of its properties in one call."""
    before = [c for c in changes if saved_at and c.at <= saved_at <= c.at + RUNC_UPDATE_TIME]
    return [change for change in before if max(before).at - change.at <= CHANGE_TIME]


def _may_be_unfinished_update(change: PropertyChange, traces: Traces) -> bool:
    """Whether the container is runc's, and a runc that was running at the change has yet to end."""
    is_unsaved = traces.saved_at is not None and traces.saved_at < change.at
    return is_unsaved and any(-SLACK <= change.at - at <= RUNC_UPDATE_TIME for at in traces.running_runcs)


def reload_trigger(reload: Reload, client: str = "", caller: str | None = None) -> Trigger:
    detail = "systemd was re-executed" if reload.is_reexec else "systemd was reloaded"
    detail += (f" by {client}" if client else "") + (f" in {caller}" if caller else "")
    if reload.may_be_deferred:
        detail += " (this version of systemd may apply a reload only when another unit starts or stops)"
    return Trigger(TriggerKind.DAEMON_RELOAD, detail, reload.at, caller)
