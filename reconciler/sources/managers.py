"""Recognises the cgroups and processes of Slurm, LXC and systemd-nspawn. Incus, LXD and Proxmox use LXC."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from reconciler.cgroup import lxc
from reconciler.cgroup.directory import Directory, Hierarchy
from reconciler.config import Paths
from reconciler.core.container import Container, Manager, Process, Spec, Toolkit
from reconciler.sources import process
from reconciler.sources.mountinfo import raise_unless_exiting, read_injection

# Outside a container, only root can create cgroups at these paths.
_LAYOUTS = (
    (Manager.SLURM, re.compile(r"/slurm[^/]*/uid_[0-9]+/(job_[0-9]+)")),
    (Manager.SLURM, re.compile(r"/[^/]+\.slice/[^/]*slurmstepd\.scope/(?!system$)([^/]+)")),
    (Manager.LXC, re.compile(r".*/lxc\.payload\.([^/]+)")),
    (Manager.LXC, re.compile(r"/lxc/([0-9]+)")),  # Proxmox
    (Manager.NSPAWN, re.compile(r"/machine\.slice/systemd-nspawn@([^/]+)\.service")),
    (Manager.NSPAWN, re.compile(r"/machine\.slice/(?!machine-qemu\\|libpod-)(?:machine-)?([^/]+)\.scope")),
    # With --keep-unit in a service of another name, only the child cgroup shows that it is a machine.
    (Manager.NSPAWN, re.compile(r"(?:/[^/]+\.slice)+/([^/]+)\.service/payload")),
)
_PATH_WORDS = re.compile(r"slurm|/lxc|/machine\.slice/|/payload")
_PROXMOX_INNER = "ns"
_UNIT_ESCAPE = re.compile(r"\\x([2-7][0-9a-f])")
_NSPAWN = "systemd-nspawn"
# Where a container's first process is, unless the container has moved it.
_INIT_CGROUPS = (".", "init.scope", "ns", "ns/init.scope", "payload", "payload/init.scope")
_PIDS_SEARCHED = 256


class Workload(NamedTuple):
    manager: Manager
    name: str


def workload_at(cgroup: str) -> Workload | None:
    """The workload that the cgroup's path suggests. `describe` confirms it."""
    if not _PATH_WORDS.search(cgroup):
        return None
    for manager, layout in _LAYOUTS:
        if match := layout.fullmatch(cgroup):
            return Workload(manager, _UNIT_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), match[1]))
    return None


def lxc_name(hierarchies: Sequence[Hierarchy], workload: Workload, cgroup: str) -> str:
    """The container's name if an LXC monitor runs it, and therefore manages its device rules. Else empty."""
    if workload.manager != Manager.LXC:
        return ""
    parent = cgroup.rpartition("/lxc.payload")[0]
    names = lxc.possible_names(workload.name)
    monitors = [f"{parent}/lxc.monitor{separator}{name}" for name in names for separator in "./"]
    is_run = any(os.path.isdir(each.directory(monitor)) for each in hierarchies for monitor in monitors)
    return workload.name if is_run else ""


def inner_cgroup(workload: Workload, cgroup: str) -> str:
    """Proxmox runs the processes in a child cgroup, and on v1 `lxc-cgroup` changes that child's rules."""
    return _PROXMOX_INNER if workload.manager == Manager.LXC and cgroup == f"/lxc/{workload.name}" else ""


def describe(paths: Paths, workload: Workload, directory: Directory, pids: list[int]) -> Container | None:
    """The workload, or None if it is not running. Raises UnreadableError."""
    container = Container(directory.cgroup, directory.cgroup, workload.manager.value, workload.name)
    if workload.manager == Manager.SLURM:
        # A job uses the host's /dev, and has no process that lives as long as the job does.
        return container if _has_task(paths.proc, pids) else None
    if not (init := _first_process(paths.proc, workload.manager, directory, pids)):
        return None
    try:
        injection = read_injection(paths, init.pid, Spec(), Toolkit())
    except OSError as error:
        raise_unless_exiting(error, init.pid, directory)
        return None
    return container._replace(injection=injection, init=init, created=int(init.started_by * 1e9))


def _has_task(proc: str, pids: list[int]) -> bool:
    """slurmstepd joins a job's cgroup before it restricts the devices, and starts the tasks afterwards."""
    running = (process.read(proc, pid) for pid in pids[:_PIDS_SEARCHED])
    return any(each and each.name != "slurmstepd" for each in running)


def _first_process(proc: str, manager: Manager, directory: Directory, pids: list[int]) -> Process | None:
    """A system container's init. None until its manager has set the container up."""
    likely = [pid for path in _INIT_CGROUPS for pid in sorted(directory.pids_in(path))]
    found = filter(None, (process.read(proc, pid) for pid in (likely or pids)[:_PIDS_SEARCHED]))
    if manager == Manager.LXC:
        init = min(found, key=process.start_order, default=None)
        return init if init and init.has_executed else None
    init = min((each for each in found if each.name != _NSPAWN), key=process.start_order, default=None)
    parent = init and process.read(proc, init.parent)
    return init if parent and parent.name == _NSPAWN else None
