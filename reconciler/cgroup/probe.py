"""Asks the kernel for a cgroup's verdicts, from a child process that joins it for a moment.

There is no other way for a v1 cgroup that allows by default, which lists only `a *:* rwm`, or for v2 programs
whose instructions are hidden. The child calls access(2), which reaches no driver.
"""

import ctypes
import os
import select
import signal
import stat
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

from reconciler.cgroup.directory import Directory
from reconciler.core.devices import CHAR, Device, Request

TIMEOUT = 2.0

_CLONE_NEWCGROUP = 0x02000000
_setns = ctypes.CDLL(None).setns


def denied_devices(
    directory: Directory, devices: Sequence[Device], devs: Sequence[str]
) -> frozenset[Request]:
    """`devs` are the host's /dev directories."""
    paths = (dev + device.path.removeprefix("/dev") for dev in devs for device in devices)
    return denied(directory, [device.request for device in devices], paths)


def denied(
    directory: Directory, requests: Sequence[Request], existing: Iterable[str] = ()
) -> frozenset[Request]:
    """The requests that the cgroup refuses. Raises OSError when it cannot be asked.

    `existing` lists device nodes to use if mknod is not permitted.
    """
    if not requests:
        return frozenset()
    with ExitStack() as stack:
        try:
            nodes = _make_nodes(requests, stack)
        except OSError:
            found = {os.stat(path).st_rdev: path for path in existing if os.path.exists(path)}
            nodes = [found.get(os.makedev(request.major, request.minor), "") for request in requests]
            if not all(nodes):
                raise
        reader, writer = os.pipe()
        stack.callback(os.close, reader)
        try:
            pid = os.fork()
            if pid == 0:
                try:
                    _join(directory)
                    os.write(writer, bytes(os.access(node, os.R_OK | os.W_OK) for node in nodes))
                finally:
                    os._exit(0)
        finally:
            os.close(writer)
        poller = select.poll()
        poller.register(reader)
        answer = os.read(reader, len(nodes)) if poller.poll(TIMEOUT * 1000) else b""
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    if len(answer) != len(requests):
        raise OSError("the probe process could not join the cgroup")
    return frozenset(request for request, allowed in zip(requests, answer, strict=True) if not allowed)


def _join(directory: Directory) -> None:
    try:
        directory.write("cgroup.procs", "0")
    except FileNotFoundError:
        # Where v2 is mounted with nsdelegate, a pod's process cannot leave its cgroup namespace.
        _setns(os.open("/proc/1/ns/cgroup", os.O_RDONLY), _CLONE_NEWCGROUP)
        directory.write("cgroup.procs", "0")


def _make_nodes(requests: Sequence[Request], stack: ExitStack) -> list[str]:
    """Unlinked nodes, reachable through our descriptors alone."""
    place = "/dev/shm"  # writable even in a container with a read-only root
    with suppress(OSError):
        place = tempfile.gettempdir()
    paths = []
    with tempfile.TemporaryDirectory(dir=place) as folder:
        for index, request in enumerate(requests):
            kind = stat.S_IFCHR if request.kind == CHAR else stat.S_IFBLK
            os.mknod(f"{folder}/{index}", kind | 0o600, os.makedev(request.major, request.minor))
            fd = os.open(f"{folder}/{index}", os.O_PATH)
            stack.callback(os.close, fd)
            paths.append(f"/proc/self/fd/{fd}")
    return paths
