"""Asks the kernel for a cgroup's verdicts, from a child process that joins it for a moment.

There is no other way for a v1 cgroup that allows by default, which lists only `a *:* rwm`, or for v2 programs
whose instructions are hidden. The child calls access(2), which checks the filter and reaches no driver.
"""

import os
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

from reconciler.cgroup.directory import Directory
from reconciler.core.devices import CHAR, Device, Request

TIMEOUT = 2.0

_CHILD = os.path.join(os.path.dirname(__file__), "probe_child.py")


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
            paths = [found.get(os.makedev(request.major, request.minor), "") for request in requests]
            if not all(paths):
                raise
            nodes = [_opened(path, stack) for path in paths]
        # A fork of our own threaded process could inherit a lock that nobody would release.
        command = [sys.executable, "-IS", _CHILD, str(directory.fd), *map(str, nodes)]
        try:
            answer = subprocess.run(
                command, capture_output=True, pass_fds=[directory.fd, *nodes], timeout=TIMEOUT, check=False
            ).stdout
        except subprocess.TimeoutExpired:
            answer = b""
    if len(answer) != len(requests):
        raise OSError("the probe process could not join the cgroup")
    return frozenset(request for request, allowed in zip(requests, answer, strict=True) if not allowed)


def _opened(path: str, stack: ExitStack) -> int:
    fd = os.open(path, os.O_PATH)
    stack.callback(os.close, fd)
    return fd


def _make_nodes(requests: Sequence[Request], stack: ExitStack) -> list[int]:
    """Unlinked nodes, reachable through our descriptors alone."""
    place = "/dev/shm"  # writable even in a container with a read-only root
    with suppress(OSError):
        place = tempfile.gettempdir()
    nodes = []
    with tempfile.TemporaryDirectory(dir=place) as folder:
        for index, request in enumerate(requests):
            kind = stat.S_IFCHR if request.kind == CHAR else stat.S_IFBLK
            os.mknod(f"{folder}/{index}", kind | 0o600, os.makedev(request.major, request.minor))
            nodes.append(_opened(f"{folder}/{index}", stack))
    return nodes
