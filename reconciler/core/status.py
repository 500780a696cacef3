"""How a container stands: its state, its risk, and the processes that it has to restart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from reconciler.base.text import first_of
from reconciler.core.container import AffectedProcess
from reconciler.core.devices import Device
from reconciler.core.findings import Code, Finding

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


def _process_names(processes: Sequence[AffectedProcess]) -> str:
    return first_of([f"PID {each.pid} ({each.command})" for each in processes], _MAX_NAMED)


def restart_findings(affected: Sequence[AffectedProcess]) -> list[Finding]:
    found = []
    if certain := [process for process in affected if process.is_certain]:
        message = (
            "these processes started while the container had no GPUs, and are still running: "
            f"{_process_names(certain)}"
        )
        hint = (
            "Restart each of these processes that uses a GPU, because it has failed or fallen back to the "
            "CPU. The PIDs are host PIDs."
        )
        found.append(Code.RESTART_APPLICATION(message, hint)._replace(severity="warning"))
    if possible := [process for process in affected if not process.is_certain]:
        message = (
            "these processes may have started while the container had no GPUs, and are still running: "
            f"{_process_names(possible)}"
        )
        hint = (
            "Restart each of these processes that should use a GPU and that `nvidia-smi` on the host does "
            "not list."
        )
        found.append(Code.RESTART_APPLICATION(message, hint))
    return found
