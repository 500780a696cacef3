"""Describes a container that a user runs without root. We report on it, and never change its filter.

Its bundle is the user's own file, often on a network file system, so it is not read. Its mounts say enough:
a rootless runtime cannot make device nodes, so it mounts each one from the host's /dev.
"""

import errno
from collections.abc import Iterable
from itertools import islice

from reconciler.base.errors import UnreadableError, reason
from reconciler.cgroup.directory import Directory
from reconciler.config import Paths
from reconciler.core import nodes, permissions
from reconciler.core.container import ROOTLESS, Container, Process, Spec, SpecNode, Toolkit
from reconciler.core.devices import CHAR, FIXED_MAJORS, RW, Rule
from reconciler.core.findings import Code, Finding
from reconciler.core.nodes import DeviceNode
from reconciler.sources import devicenodes, process
from reconciler.sources.mountinfo import read_injection
from reconciler.sources.tree import ContainerCgroup

# The user can make any number of both.
_CGROUPS_SEARCHED, _PIDS_SEARCHED = 16, 64
_EXITING = (errno.ENOENT, errno.EINVAL, errno.ESRCH)
_PERMISSIONS_HINT = (
    "Give the host's nodes mode 0666 (NVreg_DeviceFileMode). Or put the user in the nodes' group, and "
    "recreate the container with Podman's `--group-add keep-groups`."
)


def bare(cgroup: ContainerCgroup) -> Container:
    """The user chooses the id in the cgroup's name, so we show it but do not use it as the id."""
    short_id = cgroup.path.removesuffix(".scope")[-64:][:12]
    return Container(cgroup.path, cgroup.path, ROOTLESS, f"rootless-{cgroup.user}-{short_id}")


def describe(paths: Paths, cgroup: ContainerCgroup, directory: Directory) -> Container | None:
    """The container, or None if it is not running. Raises UnreadableError."""
    cgroups = (".", *islice(directory.descendants(), _CGROUPS_SEARCHED))
    pids = [pid for cgroup in cgroups for pid in directory.pids_in(cgroup)]
    init = process.oldest(paths.proc, pids[:_PIDS_SEARCHED])
    if not init or init.is_runtime:
        return None
    try:
        mounts = read_injection(paths, init.pid, Spec(), Toolkit())
        notes = _closed_by_permissions(paths, init, mounts.other_nodes)
    except OSError as error:
        if error.errno in _EXITING:
            return None
        raise UnreadableError(f"cannot read the mounts of process {init.pid}: {reason(error)}") from error
    dynamic_majors = dict(mounts.majors)
    mounted = tuple(
        SpecNode(nodes.path_of(node), major, node.minor)
        for node in sorted(mounts.other_nodes)
        if (major := dynamic_majors.get(node, FIXED_MAJORS.get(node.driver)))
    )
    spec = Spec(nodes=mounted, rules=tuple((True, Rule(CHAR, n.major, n.minor, RW)) for n in mounted))
    return bare(cgroup)._replace(spec=spec, notes=notes, init=init, created=int(init.started_by * 1e9))


def _closed_by_permissions(paths: Paths, init: Process, mounted: Iterable[DeviceNode]) -> tuple[Finding, ...]:
    """A mounted node has the host's permissions. We look there, since the container's root could hang us."""
    needed = sorted(node for node in mounted if nodes.is_gpu(node) or node in (nodes.CONTROL, nodes.UVM))
    if not needed:
        return ()
    user = devicenodes.read_user(f"{paths.proc}/{init.pid}")

    def is_closed(node: DeviceNode) -> bool:
        places = (devicenodes.host_path(dev, node) for dev in paths.dev_directories)
        found = [devicenodes.read_permissions(place) for place in places if devicenodes.number_at(place)]
        access = permissions.R_OK | permissions.W_OK
        return bool(found) and not any(permissions.allows(each, user, access) for each in found)

    closed = ", ".join(nodes.path_of(node) for node in needed if is_closed(node))
    message = f"file permissions do not let the container (uid {user.uid} on the host) open {closed}"
    return (Code.NODE_PERMISSIONS(message, _PERMISSIONS_HINT),) if closed else ()
