"""An incident is one loss of devices, from its beginning to its end.

Its times are seconds since boot, so that setting the system time does not change an outage's length.
"""

from collections import Counter
from collections.abc import Iterable
from enum import StrEnum
from math import inf
from typing import NamedTuple

from reconciler.core.processes import AffectedProcess, distinct

TICK = 0.01  # the kernel rounds a process's start time down to this
MAX_PROCESSES = 1000


class TriggerKind(StrEnum):
    DAEMON_RELOAD = "daemon-reload"
    UNIT_CHANGE = "unit-change"
    RUNTIME_UPDATE = "runtime-update"
    UNKNOWN = "unknown"


class Trigger(NamedTuple):
    kind: TriggerKind = TriggerKind.UNKNOWN
    detail: str = ""
    at: float | None = None  # Unix time; the same for every container that the trigger affected
    caller: str | None = None  # the unit that asked for a reload


class Ending(StrEnum):
    ONGOING = "ongoing"
    REPAIRED = "repaired"
    RECOVERED = "recovered"  # the devices came back without a repair that we know of
    EXITED = "exited"
    NOT_EXPECTED = "not-expected"  # the container was excluded, or should no longer have those devices


class ContainerRef(NamedTuple):
    """One run of a container."""

    id: str
    name: str
    namespace: str | None
    pod: str | None
    container: str | None
    cgroup: str
    boot: str
    inode: int  # of its cgroup
    init_pid: int  # 0 for a configured cgroup
    init_started_at: float

    @property
    def key(self) -> tuple[str, str, int]:
        return self.id, self.boot, self.inode

    @property
    def label(self) -> str:
        return f"{self.namespace}/{self.pod}/{self.container}" if self.container else self.name


class Incident(NamedTuple):
    subject: ContainerRef
    booted_at: float  # the Unix time of the boot, from which the other times count
    devices: tuple[str, ...]
    good_at: float  # when the container was last known to have its devices
    lost_at: float  # unless exact, the latest moment at which the loss can have begun
    is_exact: bool
    found_at: float  # when the container was first seen without the devices
    seen_at: float  # when it was last seen without them
    ending: Ending = Ending.ONGOING
    ended_at: float = inf  # unless exact, the latest moment at which it can have ended
    is_end_exact: bool = False
    repair_seconds: float | None = None
    trigger: Trigger = Trigger()
    processes: tuple[AffectedProcess, ...] = ()
    unlisted: int = 0  # how many processes did not fit in the list
    repeats: int = 0  # how many other losses were merged into this one
    observed_until: float = 0.0  # the observer missed no refusal from its start until then
    number: int = 0  # 0 until it is stored

    @property
    def is_open(self) -> bool:
        return self.ending == Ending.ONGOING

    @property
    def is_restored(self) -> bool:
        return self.ending in (Ending.REPAIRED, Ending.RECOVERED)

    @property
    def earliest_start(self) -> float:
        return self.lost_at if self.is_exact else self.good_at

    @property
    def earliest_end(self) -> float:
        return self.ended_at if self.is_end_exact else self.seen_at

    @property
    def shortest(self) -> float:
        """The outage lasted at least this many seconds."""
        return max(self.earliest_end - self.lost_at, 0.0)

    @property
    def longest(self) -> float:
        """The outage lasted at most this many seconds.

        This is infinite if the cgroup never had the devices, or if nobody saw the container exit.
        """
        is_bounded = self.earliest_start and (self.is_end_exact or self.ended_at > self.seen_at)
        return self.ended_at - self.earliest_start if is_bounded else inf

    @property
    def is_observed(self) -> bool:
        """Whether the kernel has named every process that it hurt, so that none has to be inferred."""
        return self.observed_until >= (self.seen_at if self.is_open else self.ended_at)

    def is_certain(self, process: AffectedProcess) -> bool:
        if process.refused_at:
            return not process.has_gpu_open
        began_during = self._surely_covers(process.started_at) and process.has_gpu_open is not None
        return began_during or self._surely_covers(process.cuda_thread_at)

    def may_have_affected(self, process: AffectedProcess) -> bool:
        """Whether the process was refused or, where the observer cannot say, may have been."""
        if process.refused_at or self.is_observed:
            return bool(process.refused_at)
        if self._surely_covers(process.cuda_thread_at):
            return True
        is_init = process.key == (self.subject.init_pid, self.subject.init_started_at)
        may_be_new = self._may_cover(process.started_at) and (not is_init or self.is_certain(process))
        return not process.has_gpu_open and (may_be_new or self._may_cover(process.cuda_thread_at))

    def _surely_covers(self, tick: float) -> bool:
        return bool(tick) and self.lost_at <= tick <= self.earliest_end - TICK

    def _may_cover(self, tick: float) -> bool:
        return bool(tick) and self.earliest_start - TICK < tick <= self.ended_at

    def with_processes(self, processes: Iterable[AffectedProcess]) -> "Incident":
        """Lists the affected processes, with those that still ran first, and of them the certain ones.

        The list takes one process of each command in turn, so that many shells cannot crowd out one job.
        """
        found = distinct(filter(self.may_have_affected, processes))
        turns, ranks = Counter[tuple[bool, bool, str]](), {}
        for each in sorted(found, key=lambda each: (each.started_at, each.pid)):
            group = each.has_ended_unseen, not self.is_certain(each), each.command
            turns[group] += 1
            ranks[each] = *group[:2], turns[group]
        ranked = sorted(ranks, key=ranks.__getitem__)
        unlisted = max(self.unlisted, len(ranked) - MAX_PROCESSES)
        return self._replace(processes=tuple(ranked[:MAX_PROCESSES]), unlisted=unlisted)

    def ended(self, ending: Ending, at: float, *, is_exact: bool = False) -> "Incident":
        return self._replace(ending=ending, ended_at=max(at, self.seen_at), is_end_exact=is_exact)

    def lost_again(self, after: float) -> "Incident":
        """The second loss, for an observer that did not see the devices come back in between."""
        seen = self.seen_at
        again = self._replace(good_at=after, lost_at=seen, found_at=seen, is_exact=False, trigger=Trigger())
        return again.with_processes(each for each in self.processes if not 0 < each.refused_at <= after)


def is_same_loss(one: Incident, other: Incident) -> bool:
    """Two observers saw the same loss unless one of them knows that the devices were back in between."""
    found = one.found_at, other.found_at
    return (
        one.subject.key == other.subject.key
        and max(one.good_at, other.good_at) <= min(found)
        and max(found) <= min(one.ended_at, other.ended_at)
    )


def merged(first: Incident, second: Incident) -> Incident:
    """Combines two observations of the same loss."""
    start = min(first, second, key=lambda each: (not each.is_exact, each.lost_at))
    end = min(
        first, second, key=lambda each: (each.ending != Ending.REPAIRED, not each.is_end_exact, each.ended_at)
    )
    # Prefer the trigger from the observer that saw the loss begin, even if it is `unknown`.
    triggers = [each.trigger for each in (start, first, second) if each.trigger.detail]
    good_at = max(first.good_at, second.good_at)
    both = end._replace(
        subject=second.subject if second.subject.name != second.subject.id[:12] else first.subject,
        booted_at=first.booted_at,
        devices=tuple(dict.fromkeys(first.devices + second.devices)),
        good_at=good_at,
        lost_at=max(start.lost_at, good_at),
        is_exact=start.is_exact,
        found_at=min(first.found_at, second.found_at),
        seen_at=min(max(first.seen_at, second.seen_at), end.ended_at),
        trigger=triggers[0] if triggers else Trigger(),
        observed_until=max(first.observed_until, second.observed_until),
        unlisted=max(first.unlisted, second.unlisted),
        repeats=max(first.repeats, second.repeats),
        number=first.number,
    )
    return both.with_processes(first.processes + second.processes)


def affected_processes(incident: Incident) -> list[AffectedProcess]:
    return [each._replace(is_certain=incident.is_certain(each)) for each in incident.processes]
