"""Turns the looks at each container into incidents. It never waits, so it can follow every repair."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from reconciler.base import clock
from reconciler.core.cause import Circumstances
from reconciler.core.incident import Ending, Incident, Subject
from reconciler.core.model import State
from reconciler.reconcile.repair import Outcome
from reconciler.reconcile.tracked import Tracked
from reconciler.sources import suspects
from reconciler.sources.process import Process

# An event that comes later than this after a denying program was loaded is about something else.
HEARING_TIME = 1.0
# While an incident lasts, it is stored again this often: after an event, and otherwise.
UPDATE_GAPS = (1.0, 30.0)


class Account(NamedTuple):
    """News of an incident."""

    tracked: Tracked | None
    incident: Incident
    circumstances: Circumstances | None = None  # only in the first, whose trigger has yet to be found


@dataclass(slots=True)
class _Run:
    """What we have seen of one run of a container. The times are seconds since boot."""

    init: Process | None
    started_at: float
    rewritten_at: float  # its last loss, or a later rewrite that it came through
    good_at: float | None = None
    touched_at: float | None = None  # an event whose look was called off
    incident: Incident | None = None
    told_at: float = 0.0


class Outages:
    def __init__(self) -> None:
        self._runs: dict[Tracked, _Run] = {}

    def note(self, tracked: Tracked, outcome: Outcome, deaf_since: float | None = None) -> Account | None:
        """`deaf_since` says that we were held up from that moment, so that an event may be an old one."""
        state, run = tracked.state, self._runs.get(tracked)
        description, status = state.description, state.status
        if run and (not description or description.init != run.init):
            return self.note_exit(tracked, is_exact=False) or self.note(tracked, outcome, deaf_since)
        if not run:
            if not description or not state.is_guarded:
                return None
            started_at = description.created / 1e9
            run = self._runs[tracked] = _Run(description.init, started_at, started_at)

        touched_at = run.touched_at or (outcome.touched_at and clock.since_boot(outcome.touched_at))
        run.touched_at = touched_at if outcome.read_at is None and outcome.unsettled else None
        if outcome.read_at is None or not status or not (status.was_read or status.state == State.IGNORED):
            return None
        is_prompt = bool(touched_at or outcome.was_written) and deaf_since is None
        # The filter of a container that has exited is taken apart, which is neither a loss nor a recovery.
        if bool(status.missing) != bool(run.incident) and not outcome.tried and _has_exited(tracked, run):
            return self.note_exit(tracked, is_exact=is_prompt)
        read_at, account = clock.since_boot(outcome.read_at), None
        if outcome.denied and status.was_read and not run.incident:
            account = _begin(tracked, run, outcome, read_at, touched_at, deaf_since)
        elif touched_at and outcome.was_written:
            run.rewritten_at = touched_at
        run.rewritten_at = max([run.rewritten_at, *(program.loaded_at for program in outcome.programs)])
        if run.incident:
            news = _go_on(tracked, run, outcome, read_at, is_prompt=is_prompt)
            account = account._replace(incident=news.incident) if account and news else account or news
        if state.is_guarded and status.was_read and not status.missing:
            run.good_at = read_at + outcome.seconds if outcome.denied else read_at
        return account

    def note_exit(self, tracked: Tracked, *, is_exact: bool) -> Account | None:
        """For a container that we no longer follow. Whether it has really exited is checked later."""
        run = self._runs.pop(tracked, None)
        if not run or not run.incident:
            return None
        return Account(None, run.incident.ended(Ending.EXITED, clock.since_boot(), is_exact=is_exact))

    def close_earlier(
        self, stored: Iterable[Incident], at: Callable[[str], Tracked | None]
    ) -> Iterator[Account]:
        """Ends for the open incidents that somebody else began, such as a daemon that has been stopped."""
        for incident in stored:
            tracked = at(incident.subject.cgroup)
            if tracked and not is_run_of(incident.subject, tracked):
                tracked = None
            run = self._runs.get(tracked) if tracked else None
            if run and run.incident:
                continue
            if run and run.good_at and run.good_at > incident.seen_at:
                yield Account(tracked, incident.ended(Ending.RECOVERED, run.good_at))
            elif tracked and tracked.state.ignored:
                yield Account(tracked, incident.ended(Ending.NOT_EXPECTED, clock.since_boot()))
            else:
                yield Account(None, incident.ended(Ending.EXITED, incident.seen_at))


def subject_of(tracked: Tracked) -> Subject:
    description, container = tracked.state.description, tracked.state.container
    assert description
    assert container
    namespace, pod, name = container.pod[1:] if container.pod else (None, None, None)
    init = (description.init.pid, description.init.started_at) if description.init else (0, 0.0)
    place = container.cgroup, suspects.boot_id(), tracked.site.inode
    return Subject(container.id, container.name, namespace, pod, name, *place, *init)


def is_run_of(subject: Subject, tracked: Tracked) -> bool:
    if not tracked.state.description:
        return False
    now = subject_of(tracked)
    return (now.key, now.init_started_at) == (subject.key, subject.init_started_at)


def _has_exited(tracked: Tracked, run: _Run) -> bool:
    inputs, init = tracked.state.result.inputs, run.init
    return bool(
        inputs and init and not suspects.still_runs(inputs.node.config.paths.proc, init.pid, init.started_at)
    )


def _begin(
    tracked: Tracked,
    run: _Run,
    outcome: Outcome,
    read_at: float,
    touched_at: float | None,
    deaf_since: float | None,
) -> Account:
    state, good_at = tracked.state, run.good_at or run.started_at
    # A program is loaded just before it is attached, unless it is a pinned one that was there all along.
    earliest = max(run.rewritten_at, good_at - HEARING_TIME)
    programs = [program for program in outcome.programs if program.loaded_at > earliest]
    loaded_at = min((program.loaded_at for program in programs), default=None)
    lost_at = max(min(filter(None, (loaded_at, touched_at, read_at))), good_at)
    is_heard = bool(run.good_at and touched_at and touched_at - lost_at < HEARING_TIME)
    is_exact = is_heard and deaf_since is None
    if run.good_at and touched_at and deaf_since:
        good_at = max(good_at, min(clock.since_boot(deaf_since), lost_at))

    if outcome.programs:
        by_systemd = any(program.is_systemds for program in programs)
    else:
        # A list does not say who wrote it, but systemd takes only what the unit leaves out.
        spec = state.container.spec if state.container else None
        is_listed = state.result.has_unit_grants or all(
            spec and spec.allows(d.request) for d in outcome.denied
        )
        by_systemd = tracked.site.cgroup.endswith((".scope", ".service")) and (is_exact or not is_listed)
    circumstances = Circumstances(run.rewritten_at, is_exact or loaded_at is not None, by_systemd)

    devices = tuple(device.number for device in outcome.denied)
    incident = Incident(
        subject_of(tracked), clock.booted_at(), devices, good_at, lost_at, is_exact, read_at, read_at
    )
    run.incident, run.rewritten_at, run.told_at = incident, lost_at, read_at
    return Account(tracked, incident, circumstances)


def _go_on(
    tracked: Tracked, run: _Run, outcome: Outcome, read_at: float, *, is_prompt: bool
) -> Account | None:
    """`is_prompt` says that an event brought this look about, a moment ago."""
    state, incident = tracked.state, run.incident
    assert incident
    assert state.status
    known = len(incident.devices)
    if outcome.denied:
        devices = tuple(dict.fromkeys((*incident.devices, *(device.number for device in outcome.denied))))
        incident = incident._replace(devices=devices, seen_at=read_at)
    if state.status.missing:
        run.incident = incident
        if len(incident.devices) == known and read_at - run.told_at < UPDATE_GAPS[not is_prompt]:
            return None
        run.told_at = read_at
        return Account(tracked, incident)

    run.incident = None
    if outcome.denied and state.status.was_read:
        incident = incident._replace(repair_seconds=outcome.seconds)
        return Account(tracked, incident.ended(Ending.REPAIRED, read_at + outcome.seconds, is_exact=True))
    if state.status.was_read and any(device.number in incident.devices for device in state.goal.needed):
        return Account(tracked, incident.ended(Ending.RECOVERED, read_at, is_exact=is_prompt))
    return Account(tracked, incident.ended(Ending.NOT_EXPECTED, read_at))
