"""How a container stands: its state, its risk, and the processes that it has to restart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from reconciler.base.text import first_of
from reconciler.core.devices import Device
from reconciler.core.findings import Code, Finding
from reconciler.core.processes import AffectedProcess

_MAX_NAMED = 10
EMPTIED = "the unit's owner has emptied its DeviceAllow= list"


class State(StrEnum):
    OK = "ok"
    DRIFTED = "drifted"
    REPAIRED = "repaired"
    FAILED = "failed"
    UNKNOWN = "unknown"
    IGNORED = "ignored"


@dataclass(frozen=True, slots=True)
class Status:
    """The result of comparing a container's filter with its entitlement."""

    state: State = State.UNKNOWN
    missing: Mapping[Device, str] = field(default_factory=dict)  # each device, and what denies it
    restored: tuple[Device, ...] = ()
    excess: tuple[Device, ...] = ()
    findings: tuple[Finding, ...] = ()
    is_partial: bool = False  # the filter was read, but only some of the devices could be checked
    is_denied: bool = False  # the filter denies some of the missing devices, so a repair may help

    @property
    def was_read(self) -> bool:
        return self.is_partial or self.state not in (State.UNKNOWN, State.IGNORED)


class Risk(NamedTuple):
    """Whether the next reload or update would remove the GPUs. `at_risk` is None if we cannot tell."""

    at_risk: bool | None = None
    reason: str = "not assessed yet"
    obstacle: str = ""  # why prevention is not applied


LOST_BEFORE = Risk(True, "the cgroup's owner has taken the devices away before")


class CdiReadiness(NamedTuple):
    """Whether a container that is started through CDI would get its GPUs, and keep them without us."""

    blockers: tuple[Finding, ...] = ()
    doubt: str = "not assessed yet"  # why there may be other blockers

    @property
    def is_ready(self) -> bool | None:
        return False if self.blockers else None if self.doubt else True


# By whether the kernel saw the refusal, and whether the process is known to need a restart.
_RESTART_ADVICE = {
    (True, True): (
        "were refused a GPU",
        "Restart each of these processes, because it has failed or fallen back to the CPU.",
    ),
    (False, True): (
        "started or called CUDA while the container had no GPUs",
        "Restart each of these processes that uses a GPU, because it has failed or fallen back to the CPU.",
    ),
    (True, False): (
        "were refused a GPU, have opened it since",
        "Restart each of these processes that still reports an error: the CUDA runtime keeps its first one.",
    ),
    (False, False): (
        "may have started while the container had no GPUs",
        "Restart each of these processes that should use a GPU and that `nvidia-smi` on the host does not "
        "list.",
    ),
}


def restart_findings(affected: Sequence[AffectedProcess]) -> list[Finding]:
    found = []
    for (was_seen, is_certain), (what, hint) in _RESTART_ADVICE.items() if affected else ():
        running = (each for each in affected if each.is_running)
        names = [p.label for p in running if (bool(p.refused_at), p.is_certain) == (was_seen, is_certain)]
        if names:
            message = f"these processes {what}, and are still running: {first_of(names, _MAX_NAMED)}"
            finding = Code.RESTART_APPLICATION(message, hint)
            found.append(finding._replace(severity="warning") if is_certain else finding)
    return found
