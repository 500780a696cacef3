"""Tells runc from crun, and finds the running runc commands, one of which may be making an update."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from reconciler.base import clock
from reconciler.config import Paths
from reconciler.sources import process
from reconciler.sources.bundle import Bundle

_NAME = re.compile(r"runc([-_.].*)?|.*-runc")
# Where engines have the runtime keep its state. containerd and Docker use these for crun too.
_STATE_ROOTS = ("/run/containerd/runc/{}", "/run/docker/runtime-runc/{}", "/run/runc")
_STATE_FILES = {"runc": "state.json", "crun": "status"}


def oci_runtime(paths: Paths, bundle: Bundle, container_id: str) -> str:
    """Its state file also shows the runtime behind a wrapper such as NVIDIA's. Empty if we cannot tell."""
    namespace = os.path.basename(os.path.dirname(bundle.directory))
    for root in _STATE_ROOTS:
        for runtime, name in _STATE_FILES.items():
            if os.access(paths.on_host(f"{root.format(namespace)}/{container_id}/{name}"), os.F_OK):
                return runtime
    is_named = "crun" in os.path.basename(bundle.runtime_binary())
    return "crun" if is_named or os.access(paths.on_host(f"/run/crun/{container_id}"), os.F_OK) else ""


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
