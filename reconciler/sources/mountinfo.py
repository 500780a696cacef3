"""Reads /proc/PID/mountinfo to find the device nodes that a hook mounted in a container."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from reconciler.base.errors import UnreadableError, reason
from reconciler.base.files import MIB, read_bytes
from reconciler.cgroup.directory import Directory
from reconciler.config import Paths
from reconciler.core import nodes
from reconciler.core.container import Injection, Mounts, Spec, SpecMount, Toolkit
from reconciler.core.devices import DYNAMIC_DRIVERS, FIXED_MAJORS
from reconciler.core.nodes import DeviceNode
from reconciler.sources import devicenodes, process

LIMIT, QUICK_LIMIT = 16 * MIB, MIB // 4

_LINE = re.compile(
    rb"(?P<id>[0-9]{1,10}) [0-9]+ (?P<major>[0-9]{1,4}):(?P<minor>[0-9]{1,7}) "
    rb"(?P<source>[^ ]+) (?P<point>[^ ]+) (?P<flags>[^ ]+)(?: .*)? - .*"
)
_DEV_MOUNT = re.compile(rb"^([0-9]{1,10}) [0-9]+ [^ ]+ [^ ]+ /dev ", re.MULTILINE)
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2})")
_GPU_PATH = re.compile(rb"/(nvidia|dri/|gdrdrv)")
_DELETED = "//deleted"
_HOOK_FLAGS = {b"ro", b"nosuid", b"noexec"}  # mount_device in libnvidia-container's src/nvc_mount.c
_THREADS_TRIED = 8


class Mount(NamedTuple):
    filesystem: int  # its st_dev
    source: str  # the path within that file system
    point: str


class _NodeMount(NamedTuple):
    mount: Mount
    has_hook_flags: bool
    id: int


def parse(data: bytes) -> Iterator[Mount]:
    """The mounts at or below /dev/nvidia*."""
    return (mount for mount, *_ in _node_mounts(data) if mount.point.startswith("/dev/nvidia"))


def _node_mounts(data: bytes) -> Iterator[_NodeMount]:
    """The mounts that may be GPU device nodes, oldest first."""
    if not _GPU_PATH.search(data):
        return
    for line in filter(_GPU_PATH.search, data.split(b"\n")):
        match = _LINE.fullmatch(line)
        if not match:
            raise UnreadableError(f"mountinfo has a line that is not a mount: {line[:60]!r}")
        filesystem = os.makedev(int(match["major"]), int(match["minor"]))
        mount = Mount(filesystem, _unescaped(match["source"]), _unescaped(match["point"]))
        yield _NodeMount(mount, _HOOK_FLAGS.issubset(match["flags"].split(b",")), int(match["id"]))


def _unescaped(path: bytes) -> str:
    """The kernel writes spaces, tabs, newlines and backslashes as octal escapes."""
    return os.fsdecode(_ESCAPE.sub(lambda escape: bytes([int(escape[1], 8)]), path))


def read_injection(paths: Paths, pid: int, spec: Spec, toolkit: Toolkit) -> Injection:
    """Finds the mounted nodes that the spec does not explain. Raises OSError if the process is gone."""
    task, table = _read_table(paths.proc, pid)
    mounts = list(_node_mounts(table))
    nothing = Injection(toolkit, has_new_root=b" /dev " not in table)
    if not mounts:
        return nothing
    host_devs = {os.stat(dev).st_dev: dev for dev in reversed(paths.dev_directories) if os.path.isdir(dev)}
    by_hook, others, foreign, majors = (
        set[DeviceNode](),
        set[DeviceNode](),
        set[DeviceNode](),
        dict[DeviceNode, int](),
    )
    for mount, has_hook_flags, _ in _unexplained(mounts, spec, paths):
        # A tenant with a user namespace can mount its own files, but they are not on the host's /dev.
        if mount.filesystem not in host_devs:
            if (node := nodes.node_at(mount.point)) and nodes.path_of(node) == mount.point:
                foreign.add(node)
        elif named := _by_name(mount):
            node, major = _by_number(named, mount, host_devs[mount.filesystem], task)
            if not node:
                continue
            # The hook mounts the directory read-write.
            looks_like_hook = spec.has_hook and (has_hook_flags or node == nodes.ALL_CAPS)
            (by_hook if looks_like_hook and mount.point == nodes.path_of(node) else others).add(node)
            majors |= {} if major is None else {node: major}
    if not (by_hook or others or foreign):
        return nothing
    return Injection(
        toolkit,
        nodes=frozenset(by_hook - {nodes.ALL_CAPS}),
        foreign_mounts=frozenset(foreign - by_hook - others),
        all_caps=nodes.ALL_CAPS in by_hook,
        majors=tuple(majors.items()),
        other_nodes=frozenset(others - by_hook - {nodes.ALL_CAPS}),
        # Checked after reading the mounts: a process can enter a user namespace but never leave it.
        forgeable=process.has_user_namespace(paths.proc, pid),
    )


def mounted_nodes(proc: str, pid: int) -> Mounts | None:
    """None if the process has no /dev, or more mounts than we can read between two repairs."""
    with suppress(OSError, UnreadableError):
        _, table = _read_table(proc, pid, QUICK_LIMIT)
        if devs := _DEV_MOUNT.findall(table):
            found = {each.id: _by_name(each.mount) for each in _node_mounts(table)}
            return Mounts(int(devs[-1]), {mount_id: node for mount_id, node in found.items() if node})
    return None


def raise_unless_exiting(error: OSError, pid: int, directory: Directory) -> None:
    """Handles an error from `read_injection`. It is ignored if the process is exiting or has moved."""
    has_no_mounts = error.errno in (errno.EINVAL, errno.ESRCH)  # every thread has left the mount namespace
    if not has_no_mounts and pid in directory.pids():
        raise UnreadableError(f"cannot read the mounts of process {pid}: {reason(error)}") from error


def _read_table(proc: str, pid: int, limit: int = LIMIT) -> tuple[str, bytes]:
    """Returns the /proc directory and mountinfo of a live thread. The main thread may have exited."""
    try:
        return f"{proc}/{pid}", read_bytes(f"{proc}/{pid}/mountinfo", limit)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        for thread in os.listdir(f"{proc}/{pid}/task")[:_THREADS_TRIED]:
            with suppress(OSError):
                return f"{proc}/{pid}/task/{thread}", read_bytes(
                    f"{proc}/{pid}/task/{thread}/mountinfo", limit
                )
        raise


def _by_name(mount: Mount) -> DeviceNode | None:
    """Identifies a mounted node by the name that it has in the host's /dev."""
    *_, folder, name = ("", "", *mount.source.removesuffix(_DELETED).split("/"))
    if name == "nvidia-caps":
        return nodes.ALL_CAPS
    return nodes.node_at(f"/dev/{folder}/{name}") or nodes.node_at(f"/dev/{name}")


def _by_number(named: DeviceNode, mount: Mount, dev: str, task: str) -> tuple[DeviceNode | None, int | None]:
    """Identifies a mounted node by its device numbers. Also returns its major, if dynamic and known."""
    is_deleted = mount.source.endswith(_DELETED)
    if is_deleted:
        number = devicenodes.number_at(f"{task}/root{mount.point}", filesystem=mount.filesystem)
    else:
        number = devicenodes.number_at(devicenodes.host_path(dev, named))
    if not number:
        # The node may date from an earlier load of its module, so it gets major 0, which no driver has.
        return named, 0 if is_deleted and named.driver in DYNAMIC_DRIVERS else None
    major, minor = number
    node = DeviceNode(named.driver, minor)
    if named.driver in DYNAMIC_DRIVERS:
        return (node if nodes.exists(node) else None), major
    return (node if major == FIXED_MAJORS[named.driver] else None), None


def _unexplained(mounts: list[_NodeMount], spec: Spec, paths: Paths) -> list[_NodeMount]:
    """Drops the mounts that the runtime made.

    Each entry in the spec explains one mount. It is the oldest that fits, as the runtime mounts before hooks
    run.
    """
    left = list(mounts)

    def take(*candidates: _NodeMount) -> bool:
        if candidates:
            left.remove(candidates[0])
        return bool(candidates)

    listed = [*spec.node_mounts, *(inner for mount in spec.node_mounts for inner in _submounts(mount, paths))]
    displaced = [each for each in listed if not take(*(m for m in left if m.mount.point == each.destination))]
    # A symlink in the image, or a later rename, can move a user's mount away from its path in the spec.
    for each in displaced:
        names = {os.path.basename(path) for path in (each.destination, _resolved(each.source, paths))}
        take(*(m for m in left if os.path.basename(m.mount.source.removesuffix(_DELETED)) in names))
    # In a user namespace the runtime cannot call mknod, so it bind-mounts the host's nodes.
    for node in spec.nodes:
        take(*(m for m in left if m.mount.point == node.path and not m.has_hook_flags))
    return left


def _resolved(source: str, paths: Paths) -> str:
    """Follows symlinks such as /dev/char/195:0, but only in /dev: a network file system could hang."""
    return devicenodes.named_by(paths, source) if source.startswith("/dev/") else source


def _submounts(mount: SpecMount, paths: Paths) -> Iterator[SpecMount]:
    """Mounting the host's /dev also brings in the mounts below it, which may look like a hook's."""
    if mount.source != "/dev":
        return
    for inner, *_ in _node_mounts(read_bytes("/proc/self/mountinfo", LIMIT)):
        if inner.point.startswith(f"{paths.dev}/"):
            below = inner.point.removeprefix(paths.dev)
            yield SpecMount(f"/dev{below}", mount.destination + below)
