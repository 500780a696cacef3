"""Finds the runc commands that are running on the node. One of them may be in the middle of an update."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from reconciler.base import clock
from reconciler.sources import process

_NAME = re.compile(r"runc([-_.].*)?|.*-runc")


def running(proc: str) -> Iterator[process.Process]:
    for pid in map(int, filter(str.isdecimal, os.listdir(proc))):
        with suppress(OSError):
            found = process.read(proc, pid)
            if found and _NAME.fullmatch(found.name) and not found.is_zombie and _is_on_the_host(proc, pid):
                yield found


def update_of(proc: str, container_id: str) -> process.Process | None:
    """A tenant could make a read of its own arguments block, so we read only those of the host's runc."""
    for runc in running(proc):
        with suppress(OSError), open(f"{proc}/{runc.pid}/cmdline", "rb") as file:
            if {b"update", os.fsencode(container_id)} <= set(file.read().split(b"\0")):
                return runc
    return None


def is_running(proc: str, runc: process.Process) -> bool:
    """One that has exited is done, even if its parent has not collected it yet."""
    now = process.read(proc, runc.pid)
    return now is not None and now.started == runc.started and not now.is_zombie


def start_times(proc: str) -> Iterator[float]:
    """The Unix time at which each began."""
    booted_at = clock.booted_at()
    return (booted_at + found.started_at for found in running(proc))


def _is_on_the_host(proc: str, pid: int) -> bool:
    """A process in a container can give itself any name."""
    return os.readlink(f"{proc}/{pid}/ns/pid") == os.readlink(f"{proc}/self/ns/pid")
