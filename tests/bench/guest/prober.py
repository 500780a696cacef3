"""A process inside a container's cgroup that notes when its devices go and when all are back.

It asks the kernel with access(2), and keeps its notes in shared memory, so it wakes nobody.
"""

import mmap
import os
import signal
import time
import traceback

from . import priority

NODES = "/run/rig/nodes"
PATIENCE = 30
_COUNT, _LAST_TRY, _CHANGES, _SLOTS = 0, 1, 2, 1 << 16


class Prober:
    """A context manager. It spins, or rests `pause` seconds between tries. Times are in nanoseconds."""

    def __init__(self, target, pause=0.0):
        self._notes = memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("q")
        self._taken = 0
        self._pid = os.fork()
        if not self._pid:
            try:
                _enter(target)
                priority.assume(0 if pause else -10)
                _probe(self._notes, [os.fsencode(name) for name in target["devices"]], pause)
            except BaseException:
                traceback.print_exc()
            os._exit(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)

    def wait_for_peace(self, seconds):
        """Until it has had its devices for that long, and has tried them since this call."""
        called = time.monotonic_ns()
        while time.monotonic_ns() < called + PATIENCE * 1e9:
            tried, count = self._notes[_LAST_TRY], self._notes[_COUNT]
            since = self._notes[_CHANGES + count - 1] if count else 0
            if count % 2 == 0 and tried > max(called, since + seconds * 1e9):
                return
            # Rarely during an outage, since the caller shares the repairer's CPU.
            time.sleep(0.02 if count % 2 else 0.002)
        raise TimeoutError(f"the devices were not back after {PATIENCE} s")

    def wait_for_loss(self):
        """Returns when it began."""
        deadline = time.monotonic() + PATIENCE
        while self._notes[_COUNT] % 2 == 0:
            if time.monotonic() > deadline:
                raise TimeoutError("the wipe took nothing")
            time.sleep(0.002)
        return self._notes[_CHANGES + self._notes[_COUNT] - 1]

    def take(self):
        """The (start, end) of each outage that has ended since the last call."""
        first, self._taken = self._taken, self._notes[_COUNT] & ~1
        times = self._notes[_CHANGES + first : _CHANGES + self._taken]
        return list(zip(times[::2], times[1::2], strict=True))


def _enter(target):
    with open(f"{target['directory']}/cgroup.procs", "w") as procs:
        procs.write("0")
    os.sched_setaffinity(0, [target["cpu"]])
    os.chdir(NODES)
    for name in target["devices"]:
        os.stat(name)  # a missing node must not pass for a denial


def _probe(notes, names, pause):
    access, clock, mode = os.access, time.monotonic_ns, os.R_OK | os.W_OK
    was_denied, count = False, 0
    while True:
        denied = False
        for name in names:
            if not access(name, mode):
                denied = True
                break
        now = clock()
        if denied != was_denied:
            notes[_CHANGES + count] = now
            was_denied = denied
            notes[_COUNT] = count = count + 1
        notes[_LAST_TRY] = now
        if pause:
            time.sleep(pause)
