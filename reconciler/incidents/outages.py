"""Turns the outcomes of checks into incidents. It never blocks, so it can run after every repair.

- A container has at most one open incident. It begins with the first check that finds a device denied, and
  ends with the first that finds none missing, or with the container's exit.
- A loss lies between `good_at` and `lost_at`. It is exact only if an event showed it, we had seen the
  container with its devices before, and the daemon had not stalled. A denying program's load time narrows it.
- A refusal bounds the loss too. It is the only sign of one that ends, or kills its container, before we look.
- A check that is abandoned passes its event's time on to the next.
- A container's filter is torn down when it exits, which is neither a loss nor a recovery.
- Rewrites up to `rewritten_at` are explained, so no trace from before then is taken for a cause.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from reconciler.base import clock
from reconciler.cgroup.recordstore import Repair
from reconciler.core.container import Process
from reconciler.core.devices import Device, Driver
from reconciler.core.filters import ProgramLoad
from reconciler.core.processes import Refusal
from reconciler.core.status import State
from reconciler.incidents import processes
from reconciler.incidents.cause import Circumstances
from reconciler.incidents.incident import TICK, ContainerRef, Ending, Incident
from reconciler.incidents.update import IncidentUpdate
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.state import ContainerState, TrackedContainer
from reconciler.sources import process

# An event that arrives more than this long after a denying program was loaded has another cause.
MAX_EVENT_DELAY = 1.0
# An ongoing incident is stored again at most this often: after an event, and after a sweep.
EVENT_GAP, SWEEP_GAP = 1.0, 30.0

_NEW_NUMBERS = "the device numbers may be new to the container, as after a kernel module is reloaded"
_NEVER_HAD = "the cgroup lacked those devices when it was first seen"


@dataclass(slots=True)
class _Observed:
    """What we have seen of one run of a container. The times are seconds since boot."""

    init: Process | None
    started_at: float
    rewritten_at: float  # rewrites until then are already explained: repaired, or harmless
    lost_at: float = 0.0  # when its last outage began
    ended_at: float = 0.0  # and when it ended
    good_at: float | None = None
    held: tuple[Device, ...] = ()  # the devices that it had at `good_at`
    last_good: ContainerState | None = None  # its state then, which still names it after its exit
    touched_at: float | None = None  # the time of an event whose check was abandoned
    stalled_since: float | None = None  # when the stall began in which that event came
    incident: Incident | None = None
    reported_at: float = 0.0


class Outages:
    def __init__(self) -> None:
        self._runs: dict[TrackedContainer, _Observed] = {}

    def note(
        self, tracked: TrackedContainer, outcome: Outcome, stalled_since: float | None
    ) -> IncidentUpdate | None:
        """`stalled_since` is when the daemon began to stall, if it did. The event may then be an old one."""
        state, run = tracked.state, self._runs.get(tracked)
        description, status = state.description, state.status
        if run and (not description or description.init != run.init):
            return self.note_exit(tracked, is_exact=False) or self.note(tracked, outcome, stalled_since)
        if not run:
            if not description or not state.is_guarded:
                return None
            started_at = description.created / 1e9
            run = self._runs[tracked] = _Observed(description.init, started_at, started_at)

        touched_at = run.touched_at or (outcome.touched_at and clock.since_boot(outcome.touched_at))
        stalled_since = run.stalled_since or stalled_since
        is_abandoned = outcome.read_at is None and outcome.unsettled
        run.touched_at, run.stalled_since = (touched_at, stalled_since) if is_abandoned else (None, None)
        if outcome.read_at is None or not status or not (status.was_read or status.state == State.IGNORED):
            return None
        is_prompt = bool(touched_at or outcome.was_written) and stalled_since is None
        read_at, update = clock.since_boot(outcome.read_at), None
        refusals = [] if run.incident or status.missing else _unexplained(tracked, run, read_at)
        has_changed = refusals or bool(status.missing) != bool(run.incident)
        if has_changed and not outcome.tried and _has_exited(tracked, run):
            return self.note_exit(tracked, is_exact=is_prompt)
        if outcome.denied and status.was_read and not run.incident:
            had_entries = state.check.has_unit_grants
            update = _begin(
                tracked, run, outcome, read_at, touched_at, stalled_since, had_entries=had_entries
            )
        elif refusals:
            update = _begin_by_refusals(tracked, run, refusals)
        elif touched_at and outcome.was_written:
            run.rewritten_at = touched_at
        run.rewritten_at = max([run.rewritten_at, *(program.loaded_at for program in outcome.programs)])
        if run.incident:
            change = _continue_incident(tracked, run, outcome, read_at, is_prompt=is_prompt)
            update = update._replace(incident=change.incident) if update and change else update or change
        if state.is_guarded and status.was_read and not status.missing:
            if run.good_at is None and not outcome.denied:
                run.rewritten_at = read_at
            run.good_at = read_at + outcome.seconds if outcome.denied else read_at
            run.held, run.last_good = state.desired.needed, state
        if update and not update.incident.is_open:
            run.ended_at = update.incident.ended_at
        return update and update._replace(log=tracked.refusals)

    def recall(self, tracked: TrackedContainer, repairs: Sequence[Repair]) -> Iterator[IncidentUpdate]:
        """The incidents of repairs that an earlier process made, and was killed too soon to store."""
        description = tracked.state.description
        assert description
        started_at = description.created / 1e9
        kept = {device.pair: device for device in tracked.state.entitlement.devices}
        for repair in (each for each in repairs if each.at > started_at):
            denied = tuple(kept.get(pair) or Device(Driver.GPU, *pair, "") for pair in repair.devices)
            denied = denied or tracked.state.desired.needed
            good_at = repair.good_at if repair.good_at > started_at else None
            run = _Observed(description.init, started_at, good_at or started_at, good_at=good_at, held=denied)
            outcome = Outcome(denied=denied, programs=tuple(repair.programs))
            update = _begin(tracked, run, outcome, repair.at, had_entries=repair.was_protected)
            yield update._replace(incident=_ended_by(update.incident, repair))

    def note_exit(self, tracked: TrackedContainer, *, is_exact: bool) -> IncidentUpdate | None:
        """For a container that we no longer follow. Whether it has really exited is checked later."""
        run = self._runs.pop(tracked, None)
        circumstances = None
        if run and not run.incident and (refusals := _refusals(tracked, run, run.held)):
            circumstances = _begin_by_refusals(tracked, run, refusals).circumstances
        if not run or not run.incident:
            return None
        ended = run.incident.ended(Ending.EXITED, clock.since_boot(), is_exact=is_exact)
        return IncidentUpdate(None, ended, circumstances, tracked.refusals)

    def ongoing(self, at: float) -> list[IncidentUpdate]:
        """The ongoing incidents at shutdown.

        `at` is the last moment at which the daemon was reading events.
        """
        lasting = [(tracked, run.incident) for tracked, run in self._runs.items() if run.incident]
        return [
            IncidentUpdate(tracked, each._replace(seen_at=max(each.seen_at, at)), log=tracked.refusals)
            for tracked, each in lasting
        ]

    def close_stale(
        self, stored: Iterable[Incident], at: Callable[[str], TrackedContainer | None]
    ) -> Iterator[IncidentUpdate]:
        """Ends the open incidents that another process stored, such as an earlier run of the daemon."""
        for incident in stored:
            tracked = at(incident.subject.cgroup)
            if tracked and not is_run_of(incident.subject, tracked):
                tracked = None
            run = self._runs.get(tracked) if tracked else None
            if run and run.incident:
                continue
            if run and run.good_at and run.good_at > incident.seen_at:
                yield IncidentUpdate(tracked, incident.ended(Ending.RECOVERED, run.good_at))
            elif tracked and tracked.state.ignored:
                yield IncidentUpdate(tracked, incident.ended(Ending.NOT_EXPECTED, clock.since_boot()))
            else:  # if it has not exited, the investigation drops this
                yield IncidentUpdate(None, incident.ended(Ending.EXITED, incident.seen_at))


def subject_of(state: ContainerState) -> ContainerRef:
    description, container = state.description, state.container
    assert description
    assert container
    pod, init = container.pod, description.init
    return ContainerRef(
        id=container.id,
        name=container.name,
        namespace=pod.namespace if pod else None,
        pod=pod.name if pod else None,
        container=pod.container if pod else None,
        cgroup=container.cgroup,
        boot=processes.boot_id(),
        inode=state.cgroup.inode,
        init_pid=init.pid if init else 0,
        init_started_at=init.started_at if init else 0.0,
    )


def is_run_of(subject: ContainerRef, tracked: TrackedContainer) -> bool:
    if not tracked.state.description:
        return False
    now = subject_of(tracked.state)
    return (now.key, now.init_started_at) == (subject.key, subject.init_started_at)


def _has_exited(tracked: TrackedContainer, run: _Observed) -> bool:
    inputs, init = tracked.state.check.inputs, run.init
    return bool(
        inputs and init and process.has_exited(inputs.node.config.paths.proc, init.pid, init.started_at)
    )


def _refusals(tracked: TrackedContainer, run: _Observed, devices: Iterable[Device]) -> list[Refusal]:
    """The refusals of these devices since the container last had them, that only a loss can explain."""
    if not tracked.refusals.pending:
        return []
    after, numbers = max(run.good_at or run.started_at, run.ended_at + TICK), {each.pair for each in devices}
    return [r for r in tracked.refusals.pending if r.at > after and r.device in numbers and not r.child]


def _unexplained(tracked: TrackedContainer, run: _Observed, read_at: float) -> list[Refusal]:
    """The refusals between two checks that both found the devices allowed."""
    kept = (device for device in run.held if device in tracked.state.entitlement.devices)
    return [each for each in _refusals(tracked, run, kept) if each.at < read_at]


def _begin_by_refusals(
    tracked: TrackedContainer, run: _Observed, refusals: Sequence[Refusal]
) -> IncidentUpdate:
    numbers, times = {each.device for each in refusals}, [each.at for each in refusals]
    outcome = Outcome(denied=tuple(device for device in run.held if device.pair in numbers))
    assert run.last_good
    had_entries = run.last_good.check.has_unit_grants
    update = _begin(tracked, run, outcome, min(times), had_entries=had_entries, last_known=run.last_good)
    run.incident = update.incident._replace(seen_at=max(times))
    return update


def _begin(
    tracked: TrackedContainer,
    run: _Observed,
    outcome: Outcome,
    read_at: float,
    touched_at: float | None = None,
    stalled_since: float | None = None,
    *,
    had_entries: bool,
    last_known: ContainerState | None = None,
) -> IncidentUpdate:
    """`had_entries` says that the container's unit had entries of ours."""
    # Our patched copy of a program shows that there was a repair after the original was loaded.
    repaired_after = max((each.loaded_at for each in outcome.programs if each.is_copy), default=0.0)
    since = max(run.rewritten_at, repaired_after)
    good_at = run.good_at or run.started_at
    no_trigger = _why_no_trigger(tracked, run, outcome.denied)
    # A program is loaded just before it is attached, unless it is a pinned one that was there all along.
    programs = [each for each in outcome.programs if each.denies and each.loaded_at > since]
    if _is_pinned_program_back(tracked, outcome, programs):
        # A reload first attaches systemd's own program, which we may have seen and found harmless.
        since = max(run.started_at, run.lost_at, repaired_after)
    loaded_at = (
        min((each.loaded_at for each in programs), default=None) if no_trigger != _NEW_NUMBERS else None
    )
    event_at = touched_at if run.good_at and not no_trigger else None
    refused_at = min((each.at for each in _refusals(tracked, run, outcome.denied)), default=None)
    lost_at = max(min(filter(None, (loaded_at, event_at, refused_at, read_at))), good_at)
    is_exact = bool(event_at and event_at - lost_at < MAX_EVENT_DELAY and stalled_since is None)
    if tracked.refusals.pending and loaded_at and run.good_at and not no_trigger:
        # A refusal may wake us before the event does.
        is_exact |= (refused_at or read_at) - loaded_at < MAX_EVENT_DELAY
    if event_at and stalled_since:
        good_at = max(good_at, min(clock.since_boot(stalled_since), lost_at))

    circumstances = Circumstances(
        since=since,
        is_timed=is_exact or loaded_at is not None,
        # If its unit listed the devices, only an event can show that systemd took them.
        by_systemd=(is_exact or not had_entries)
        and _may_be_systemds(tracked, outcome, programs, is_exact=is_exact),
        has_program=bool(programs),
        was_protected=bool(tracked.state.unit.protected),
        no_trigger=no_trigger,
    )
    devices = tuple(device.number for device in outcome.denied)
    subject = subject_of(last_known or tracked.state)
    incident = Incident(subject, clock.booted_at(), devices, good_at, lost_at, is_exact, read_at, read_at)
    run.incident, run.reported_at = incident, read_at
    run.lost_at = run.rewritten_at = lost_at
    return IncidentUpdate(tracked, incident, circumstances)


def _ended_by(incident: Incident, repair: Repair) -> Incident:
    """The note was made just before the repair's first write."""
    return incident._replace(seen_at=max(incident.seen_at, repair.at)).ended(
        Ending.REPAIRED, repair.at + TICK
    )


def _why_no_trigger(tracked: TrackedContainer, run: _Observed, denied: Sequence[Device]) -> str:
    """Returns why the loss may have no trigger, or "" if the container is known to have had the devices."""
    if run.good_at:
        return _NEW_NUMBERS if set(denied).isdisjoint(run.held) else ""
    if not run.init:
        return _NEVER_HAD
    # The GPUs' major is fixed. Any other may have moved while nothing was watching.
    return "" if any(device.driver == Driver.GPU for device in denied) else _NEW_NUMBERS


def _is_pinned_program_back(
    tracked: TrackedContainer, outcome: Outcome, new_denying: Sequence[ProgramLoad]
) -> bool:
    """On a reload, systemd attaches crun's pinned program again, so no program that denies is new."""
    has_old_denying = any(program.denies and not program.is_systemds for program in outcome.programs)
    return has_old_denying and not new_denying and tracked.cgroup.path.endswith(".scope")


def _may_be_systemds(
    tracked: TrackedContainer, outcome: Outcome, denying: Sequence[ProgramLoad], *, is_exact: bool
) -> bool:
    state = tracked.state
    if _is_pinned_program_back(tracked, outcome, denying):
        return True
    if outcome.programs:
        return any(program.is_systemds for program in denying)
    # A v1 list does not show who wrote it, but systemd removes only devices that the unit does not list.
    spec = state.container.spec if state.container else None
    is_in_spec = all(spec and spec.allows(device.request) for device in outcome.denied)
    return tracked.cgroup.path.endswith((".scope", ".service")) and (is_exact or not is_in_spec)


def _continue_incident(
    tracked: TrackedContainer, run: _Observed, outcome: Outcome, read_at: float, *, is_prompt: bool
) -> IncidentUpdate | None:
    """Updates or ends the ongoing incident. `is_prompt` says that a recent event triggered this check."""
    state, incident = tracked.state, run.incident
    assert incident
    assert state.status
    known = incident.devices, incident.subject
    incident = incident._replace(subject=subject_of(state))  # it may have been renamed
    if outcome.denied or state.status.missing:
        devices = tuple(dict.fromkeys((*incident.devices, *(device.number for device in outcome.denied))))
        incident = incident._replace(devices=devices, seen_at=read_at)
    if state.status.missing:
        run.incident = incident
        is_same = (incident.devices, incident.subject) == known and not tracked.refusals.pending
        if is_same and read_at - run.reported_at < (EVENT_GAP if is_prompt else SWEEP_GAP):
            return None
        run.reported_at = read_at
        return IncidentUpdate(tracked, incident)

    run.incident = None
    if outcome.denied and state.status.was_read:
        incident = incident._replace(repair_seconds=outcome.seconds)
        return IncidentUpdate(
            tracked, incident.ended(Ending.REPAIRED, read_at + outcome.seconds, is_exact=True)
        )
    if outcome.repaired_by_another:
        return IncidentUpdate(tracked, _ended_by(incident, outcome.repaired_by_another))
    if state.status.was_read and any(device.number in incident.devices for device in state.desired.needed):
        return IncidentUpdate(tracked, incident.ended(Ending.RECOVERED, read_at, is_exact=is_prompt))
    return IncidentUpdate(tracked, incident.ended(Ending.NOT_EXPECTED, read_at))
