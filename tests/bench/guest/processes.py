"""What processes cost, from the kernel's own accounts."""

import contextlib
import glob
import itertools
import os
import subprocess
import time
from pathlib import Path


def pin_all(cpus):
    """Every thread in the rig's PID namespace."""
    for task in glob.glob("/proc/[0-9]*/task/*"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(os.path.basename(task)), cpus)


def cpu_seconds(pid):
    """From its CPU clock, as clock_getcpuclockid(3) names it: ticks are too coarse for an idle process."""
    return time.clock_gettime(~pid << 3 | 2)


def holdings(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    descriptors = watches = 0
    for entry in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            watches += entry.read_text().count("inotify wd:")
            descriptors += 1
    resident, peak = (int(status[key].split()[0]) / 1024 for key in ("VmRSS", "VmHWM"))
    return {"resident": resident, "peak": peak, "descriptors": descriptors, "watches": watches}


def wall_seconds(command):
    started = time.monotonic()
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


def bursts(pid, count):
    """The CPU seconds of its next bursts of work. Half a second of rest ends one."""
    step, rest, noise = 0.05, 10, 0.001
    readings, ends = [cpu_seconds(pid)], []
    deadline = time.monotonic() + 120
    while len(ends) <= count:
        if time.monotonic() > deadline:
            raise TimeoutError(f"saw {len(ends)} rests in 120 s")
        time.sleep(step)
        readings.append(cpu_seconds(pid))
        is_resting = len(readings) > rest and readings[-1] - readings[-1 - rest] < noise
        if is_resting and (not ends or readings[-1] - ends[-1] > 3 * noise):
            ends.append(readings[-1])
    return [after - before for before, after in itertools.pairwise(ends)]
