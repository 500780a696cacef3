"""The only place that signals a container's process."""

import ctypes
import os
import signal
from contextlib import suppress

from reconciler.core.processes import AffectedProcess
from reconciler.sources import process

_SYS_PIDFD_SEND_SIGNAL = 424  # on every architecture; a Python built for an old glibc lacks the function

_libc = ctypes.CDLL(None, use_errno=True)


def send(proc: str, target: AffectedProcess, number: signal.Signals) -> bool:
    """Returns False if the process has ended. Raises OSError.

    A descriptor of /proc/PID stands for one process for good. We check the start time after opening it, so
    the signal cannot reach a process that gets the PID later.
    """
    with suppress(FileNotFoundError, ProcessLookupError):
        fd = os.open(f"{proc}/{target.pid}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not process.is_alive(proc, target.pid, target.started_at):
                return False
            if _libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_SEND_SIGNAL, fd, number, 0, 0))):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return True
        finally:
            os.close(fd)
    return False
