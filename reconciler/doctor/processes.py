"""Who runs in a container, and with which CUDA_VISIBLE_DEVICES. No other variable is kept."""

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from reconciler.base.errors import GoneError
from reconciler.cgroup.directory import Directory, Hierarchy
from reconciler.core.container import Process
from reconciler.core.permissions import User
from reconciler.sources import process
from reconciler.sources.bundle import CUDA_DEVICES
from reconciler.sources.devicenodes import read_user

MAX_PROCESSES = 256
_MAX_ENVIRONMENT, _MAX_VALUE = 128 << 10, 4096


class Member(NamedTuple):
    """A process in the container."""

    pid: int
    name: str
    user: User
    cuda_devices: str | None  # as it was started; a change that it made itself is not seen

    @property
    def label(self) -> str:
        return f"process {self.pid} ({self.name})"


class Members(NamedTuple):
    listed: tuple[Member, ...] = ()  # the one that the operator named comes first
    has_device_open: bool = False


def read_members(
    proc: str, hierarchies: Sequence[Hierarchy], cgroup: str, init: Process, named: int | None
) -> Members:
    """Raises GoneError or OSError. Reading an environment hangs if its process is stuck in a driver."""
    with closing(Directory.find(hierarchies, cgroup)) as directory:
        pids = sorted(directory.pids(), key=lambda pid: (pid != named, pid))[:MAX_PROCESSES]
    try:
        own = os.readlink(f"{proc}/{init.pid}/ns/pid")
    except (FileNotFoundError, ProcessLookupError):
        raise GoneError from None
    found = []
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            # One in another PID namespace belongs to a nested container, which has devices of its own.
            is_own = pid == named or os.readlink(f"{proc}/{pid}/ns/pid") == own
            if is_own and (each := process.read(proc, pid)) and not each.is_zombie:
                found.append(Member(pid, each.name, read_user(f"{proc}/{pid}"), _variable(f"{proc}/{pid}")))
    return Members(tuple(found), any(process.open_nodes(proc, (member.pid for member in found))))


def _variable(task: str) -> str | None:
    with open(f"{task}/environ", "rb") as file:
        _, name, rest = (b"\0" + file.read(_MAX_ENVIRONMENT)).partition(f"\0{CUDA_DEVICES}=".encode())
    value, end, _ = rest.partition(b"\0")
    return os.fsdecode(value[:_MAX_VALUE]) if name and end else None
