"""Keeps systemd from denying every device while it applies a change of ours on cgroup v1.

systemd writes `a` to devices.deny, and then each rule. The kernel refuses that `a` while the cgroup has a
child (devcgroup_update_access in security/device_cgroup.c), and systemd goes on to the rules. So we give the
cgroup an empty child, the shield, for the length of our call.

A shield that stayed would keep the owner from revoking a device. A janitor process removes it if we die, and
the next daemon or command does if the janitor dies with us.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from reconciler.cgroup.directory import SHIELD_NAME, SHIELD_PREFIX
from reconciler.sources import process

# The kernel counts a removed child until an RCU grace period has passed.
LINGERS = 0.05
_JANITOR = """
import os, sys
for path in sys.stdin.buffer.read().split(b"\\0"):
    try:
        os.rmdir(path)
    except OSError:
        pass
"""


def remove_leftovers(directory: str) -> None:
    """Removes the shields whose process has ended."""
    with suppress(OSError):
        for name in os.listdir(directory) if os.stat(directory).st_nlink > 2 else ():
            if (match := SHIELD_NAME.fullmatch(name)) and process.has_exited("/proc", int(match[1]), None):
                os.rmdir(f"{directory}/{name}")


class Shields:
    """The janitor is started for the first shield, and ends at `close`."""

    def __init__(self) -> None:
        self._janitor: subprocess.Popen[bytes] | None = None

    @contextmanager
    def over(self, directory: str) -> Iterator[None]:
        """Raises OSError."""
        path = f"{directory}/{SHIELD_PREFIX}{os.getpid()}"
        self._janitor = self._janitor or _start_janitor()
        assert self._janitor.stdin
        self._janitor.stdin.write(os.fsencode(path) + b"\0")
        with suppress(FileExistsError):  # an earlier process had our PID
            os.mkdir(path)
        try:
            yield
        finally:
            with suppress(FileNotFoundError):
                os.rmdir(path)

    def close(self) -> None:
        if janitor := self._janitor:
            self._janitor = None
            janitor.kill()
            janitor.communicate()


def _start_janitor() -> "subprocess.Popen[bytes]":
    """It inherits blocked signals, so the SIGTERM that systemd sends after a crash does not end it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        command = [sys.executable, "-IS", "-c", _JANITOR]
        return subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
