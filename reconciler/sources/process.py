"""Reads processes from /proc/PID/stat.

Most other files there can block if the process is stuck in a driver.
"""

import errno
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from reconciler.base import clock
from reconciler.base.errors import is_exhaustion
from reconciler.cgroup.hierarchy import Hierarchy

_PF_FORKNOEXEC = 0x40
_TICKS = os.sysconf("SC_CLK_TCK")
_RUNTIME_NAMES = re.compile(r"runc:\[.*|(runc|crun|youki)([-_.].*)?|exe|[0-9]+|memfd:.*|.*-runc")
_RUNTIME_SECONDS = 5


class Process(NamedTuple):
    pid: int
    started: int  # in ticks since boot; together with the pid, it guards against PID reuse
    name: str
    has_executed: bool
    is_zombie: bool = False  # every thread has ended
    parent: int = 0

    @property
    def started_at(self) -> float:
        """The earliest moment at which it can have started, in seconds since boot."""
        return self.started / _TICKS

    @property
    def started_by(self) -> float:
        """The latest moment at which it can have started, in seconds since boot."""
        return (self.started + 1) / _TICKS

    @property
    def is_runtime(self) -> bool:
        """Whether it may still be the runtime's own process. A workload's name delays us only briefly."""
        if not _RUNTIME_NAMES.fullmatch(self.name):
            return False
        return not self.has_executed or clock.since_boot() - self.started_at < _RUNTIME_SECONDS


def read(proc: str, pid: int) -> Process | None:
    """None when it is gone. Raises OSError when we cannot tell."""
    try:
        fd = os.open(f"{proc}/{pid}/stat", os.O_RDONLY)
        try:
            head, _, tail = os.read(fd, 1024).rpartition(b") ")
        finally:
            os.close(fd)
        fields = tail.split(maxsplit=20)
        name = head.partition(b"(")[2].decode(errors="replace")
        is_zombie = fields[0] == b"Z" and int(fields[17]) <= 1
        has_executed = not int(fields[6]) & _PF_FORKNOEXEC
        return Process(pid, int(fields[19]), name, has_executed, is_zombie, int(fields[1]))
    except (FileNotFoundError, ProcessLookupError):
        return None
    except (ValueError, IndexError) as error:
        raise OSError(errno.EIO, f"{proc}/{pid}/stat is malformed") from error


def is_alive(proc: str, process: Process) -> bool:
    now = read(proc, process.pid)
    return now is not None and now.started == process.started


def start_order(process: Process) -> tuple[int, int]:
    return process.started, process.pid


def oldest(proc: str, pids: Iterable[int]) -> Process | None:
    processes = filter(None, (read(proc, pid) for pid in pids))
    return min(processes, key=start_order, default=None)


def has_user_namespace(proc: str, pid: int) -> bool:
    """Whether its user namespace differs from ours.

    uid_map cannot show that: a tenant can copy the host's.
    """
    try:
        return os.readlink(f"{proc}/{pid}/ns/user") != os.readlink("/proc/self/ns/user")
    except FileNotFoundError:
        return False  # the process is gone, or the kernel has no user namespaces
    except OSError:
        return True


def cgroup_of(proc: str, pid: int, hierarchy: Hierarchy) -> str | None:
    """None when the process is gone, or lies outside our cgroup namespace."""
    try:
        with open(f"{proc}/{pid}/cgroup", "rb", buffering=0) as file:
            lines = os.fsdecode(file.read()).split("\n")
    except OSError as error:
        if is_exhaustion(error):
            raise
        return None
    for line in filter(None, lines):
        controllers, _, path = line.partition(":")[2].partition(":")
        if "devices" in controllers.split(",") if hierarchy.version == 1 else not controllers:
            return None if path.startswith("/..") else path
    return None
