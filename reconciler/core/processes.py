"""The processes that a loss hurt, and the kernel's refusals that show it. Times are seconds since boot."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from reconciler.core.devices import Number

RECENT_REFUSALS = 20
MAX_REFUSALS = 1024  # of one container, that wait for an incident


class SentSignal(NamedTuple):
    name: str
    at: float


class AffectedProcess(NamedTuple):
    """A process that an outage hurt, or may have. The start time guards against PID reuse."""

    pid: int  # 0 if it ended unseen, and we run in a nested PID namespace
    started_at: float  # the time of its refusal, if it ended unseen
    command: str
    # For a refused process, whether it has opened the device since. None if there was no time to look.
    has_gpu_open: bool | None = False
    container_pid: int = 0  # 0 if unknown
    refused_at: float = 0.0  # 0 if we only infer that it was hurt
    cuda_thread_at: float = 0.0  # when it began a thread such as a failed call to CUDA leaves
    signals: tuple[SentSignal, ...] = ()
    # These two are not stored.
    is_certain: bool = False
    is_running: bool = True

    @property
    def key(self) -> tuple[int, float]:
        return self.pid, self.started_at

    @property
    def has_ended_unseen(self) -> bool:
        return self.started_at == self.refused_at

    @property
    def label(self) -> str:
        if not self.pid or self.container_pid in (0, self.pid):
            return f"PID {self.pid} ({self.command})" if self.pid else self.label_in_container
        return f"PID {self.pid} ({self.command}, PID {self.container_pid} in the container)"

    @property
    def label_in_container(self) -> str:
        if self.container_pid:
            return f"{self.command} (PID {self.container_pid} in the container)"
        return f"{self.command} (PID {self.pid} on the node)"


def distinct(processes: Iterable[AffectedProcess]) -> list[AffectedProcess]:
    """Each process once, with all of its signals. Its latest refusal outranks all else that is known."""

    def weight(each: AffectedProcess) -> tuple[float, bool]:
        return each.refused_at, bool(each.has_gpu_open) if each.refused_at else each.is_certain

    found: dict[object, AffectedProcess] = {}
    for each in processes:
        key = (each.pid, each.container_pid, "ended") if each.has_ended_unseen else each.key
        known = found.get(key, each)
        signals = tuple(sorted({*known.signals, *each.signals}, key=lambda sent: sent.at))
        found[key] = max(each, known, key=weight)._replace(signals=signals)
    # A process that is refused again and again may end before we look at its last refusal.
    seen = {name for each in found.values() if not each.has_ended_unseen for name in _names(each)}
    return [each for each in found.values() if not each.has_ended_unseen or seen.isdisjoint(_names(each))]


class Refusal(NamedTuple):
    at: float
    device: Number
    pid: int  # each PID is 0 if the kernel could not say
    container_pid: int
    command: str
    child: int  # the id of its child cgroup, which may be denied the device on purpose; 0 outside one
    kernel_pid: int  # by which the observer knows it


def _names(process: AffectedProcess | Refusal) -> list[tuple[str, int]]:
    """The kernel gives one PID or both, and always the same for one process."""
    return [name for name in (("ours", process.pid), ("inner", process.container_pid)) if name[1]]


class RefusalLog:
    """What the observer has said of one container. Only the event loop uses it."""

    __slots__ = ("_still_refused", "complete_since", "pending", "recent")

    def __init__(self) -> None:
        self.complete_since = inf  # no refusal after this time is missing
        self.recent: dict[object, Refusal] = {}  # of any GPU device, the oldest first
        self.pending: list[Refusal] = []  # of its own devices, until an incident takes them
        self._still_refused: dict[object, dict[Number, Refusal]] = {}  # by process

    def add(self, refusal: Refusal, *, is_own_device: bool) -> None:
        key = refusal.pid, refusal.container_pid, refusal.device
        self.recent.pop(key, None)
        self.recent[key] = refusal
        if len(self.recent) > RECENT_REFUSALS:
            del self.recent[next(iter(self.recent))]
        if not is_own_device:
            return
        self.pending.append(refusal)
        if len(self.pending) > MAX_REFUSALS:
            self.missed(self.pending.pop(0).at)
        if not (names := _names(refusal)):
            self.missed(refusal.at)
            return
        self._still_refused.setdefault(names[0], {})[refusal.device] = refusal
        if len(self._still_refused) > MAX_REFUSALS:
            del self._still_refused[next(iter(self._still_refused))]

    def missed(self, at: float) -> None:
        """Some refusal until that time cannot be put down to a process."""
        self.complete_since = max(self.complete_since, at)

    def allow(self, opened: Refusal) -> None:
        """The process has been allowed a device that it was refused."""
        for name in _names(opened)[:1]:
            self._still_refused.get(name, {}).pop(opened.device, None)

    def still_refused(self, process: AffectedProcess) -> list[Refusal]:
        return [each for name in _names(process) for each in self._still_refused.get(name, {}).values()]

    def follows(self, process: AffectedProcess) -> bool:
        """Whether we will hear of its next open. We do not if an earlier daemon saw its refusal."""
        return any(name in self._still_refused for name in _names(process))

    def with_later_opens(self, process: AffectedProcess) -> AffectedProcess:
        """A descriptor would not show this, because it may be older than the refusal."""
        if process.refused_at and any(self._still_refused.get(name) == {} for name in _names(process)):
            return process._replace(has_gpu_open=True, is_certain=False)
        return process

    def take(self, until: float) -> list[Refusal]:
        taken = [each for each in self.pending if each.at <= until]
        self.pending = [each for each in self.pending if each.at > until]
        return taken
