"""Reads processes: their state, their PIDs, their threads, and the NVIDIA device nodes that they have open.

Many files in /proc/PID can block if the process is stuck in a driver, so we read only those that cannot. No
descriptor's link is followed, since its file system could hang.
"""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from reconciler.base.errors import is_exhaustion
from reconciler.cgroup.directory import Hierarchy
from reconciler.core.container import Process

_PF_FORKNOEXEC = 0x40

# A tenant can create any number of processes and descriptors, so the search is limited.
_MOST_PER_PROCESS, _MOST_IN_ALL = 1024, 32768

_SHELLS = ("sh", "ash", "bash", "csh", "dash", "fish", "ksh", "tcsh", "zsh")

_NSPID = re.compile(rb"^NSpid:(.*)$", re.MULTILINE)
_FDINFO = re.compile(rb"^flags:\s*([0-7]+)\nmnt_id:\s*([0-9]+)$", re.MULTILINE)


def read(proc: str, pid: int) -> Process | None:
    """None when it is gone. Raises OSError when we cannot tell."""
    try:
        name, fields = _stat(proc, pid)
        is_zombie = fields[0] == b"Z" and int(fields[17]) <= 1
        has_executed = not int(fields[6]) & _PF_FORKNOEXEC
        return Process(pid, int(fields[19]), name, has_executed, is_zombie, int(fields[1]))
    except (FileNotFoundError, ProcessLookupError):
        return None
    except (ValueError, IndexError) as error:
        raise OSError(errno.EIO, f"{proc}/{pid}/stat is malformed") from error


def _stat(proc: str, pid: int) -> tuple[str, list[bytes]]:
    """The name, and the fields from the state on, in the order of proc_pid_stat(5)."""
    fd = os.open(f"{proc}/{pid}/stat", os.O_RDONLY)
    try:
        head, _, tail = os.read(fd, 1024).rpartition(b") ")
    finally:
        os.close(fd)
    return head.partition(b"(")[2].decode(errors="replace"), tail.split(maxsplit=20)


def is_interactive_shell(proc: str, process: Process) -> bool:
    with suppress(OSError):
        return process.name in _SHELLS and _stat(proc, process.pid)[1][4] != b"0"  # it has a terminal
    return False


def cuda_threads(proc: str, pid: int) -> list[Process]:
    """From driver 550, libcuda names a thread so when it is first called, even if the call fails."""
    with suppress(OSError), os.scandir(tasks := f"{proc}/{pid}/task") as entries:
        others = (int(entry.name) for entry in islice(entries, _MOST_PER_PROCESS) if entry.name != str(pid))
        return [each for tid in others if (each := read(tasks, tid)) and each.name.startswith("cuda")]
    return []


def namespace_pids(proc: str, pid: int | str) -> list[int]:
    """Its PID in our namespace, and then in each nested one that it is in. Empty if we cannot tell."""
    with suppress(OSError), open(f"{proc}/{pid}/status", "rb") as status:
        if match := _NSPID.search(status.read()):
            return [int(each) for each in match[1].split()]
    return []


def pid_namespace(proc: str, pid: int | str) -> tuple[int, int]:
    """The device and inode that identify it, or zeroes if we cannot tell."""
    with suppress(OSError):
        status = os.stat(f"{proc}/{pid}/ns/pid")
        return status.st_dev, status.st_ino
    return 0, 0


def is_alive(proc: str, pid: int, started_at: float | None) -> bool:
    """A zombie is not, and neither is a process whose PID was reused. Raises OSError when we cannot tell."""
    found = read(proc, pid)
    return bool(found and not found.is_zombie and started_at in (None, found.started_at))


def has_exited(proc: str, pid: int, started_at: float | None) -> bool:
    """The opposite of `is_alive`, except that it is False when we cannot tell."""
    try:
        return not is_alive(proc, pid, started_at)
    except OSError:
        return False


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


class Descriptor(NamedTuple):
    pid: int
    path: str  # the tenant can choose this
    mount_id: int  # but not this


def open_nodes(proc: str, pids: Iterable[int]) -> Iterator[Descriptor]:
    """Leaves out O_PATH descriptors, which the device filter does not check."""
    for pid, fd in islice(_descriptors(proc, pids), _MOST_IN_ALL):
        with suppress(OSError):
            if (path := os.readlink(f"{proc}/{pid}/fd/{fd}")).startswith("/dev/nvidia"):
                # One read gives both fields, so a process cannot swap the descriptor between them.
                with open(f"{proc}/{pid}/fdinfo/{fd}", "rb") as file:
                    match = _FDINFO.search(file.read(256))
                if match and not int(match[1], 8) & os.O_PATH:
                    yield Descriptor(pid, path, int(match[2]))


def _descriptors(proc: str, pids: Iterable[int]) -> Iterator[tuple[int, str]]:
    for pid in pids:
        with suppress(OSError), os.scandir(f"{proc}/{pid}/fd") as entries:
            yield from ((pid, entry.name) for entry in islice(entries, _MOST_PER_PROCESS))
