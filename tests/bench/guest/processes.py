"""What processes cost, from the kernel's own accounts."""

import contextlib
import glob
import itertools
import os
import subprocess
import time
from pathlib import Path

_GONE = FileNotFoundError, ProcessLookupError
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


def pin_all(cpus):
    """Every thread in the rig's PID namespace."""
    for task in glob.glob("/proc/[0-9]*/task/*"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(os.path.basename(task)), cpus)


def family(pid):
    """It and its living descendants."""
    assert _LISTS_CHILDREN, "this kernel lacks CONFIG_PROC_CHILDREN"
    members = [pid]
    for member in members:
        with contextlib.suppress(*_GONE):
            for task in os.listdir(f"/proc/{member}/task"):
                with contextlib.suppress(*_GONE):
                    members += map(int, _read(f"/proc/{member}/task/{task}/children").split())
    return members


def cpu_seconds(pid):
    """Of its family, dead children included."""
    return sum(_of_each(pid, _cpu_seconds))


def is_working(pid):
    """Whether a thread of its family is running, or waiting for a CPU."""

    def has_runner(member):
        return any(_stat(f"{member}/task/{task}")[0] == b"R" for task in os.listdir(f"/proc/{member}/task"))

    return any(_of_each(pid, has_runner))


def holdings(pid):
    """Summed over its family, so a page that two of them share counts twice."""
    each = _of_each(pid, _holdings)
    return {key: sum(held[key] for held in each) for key in each[0]} | {"processes": len(each)}


def peak_of_child(pid, module, seconds):
    """The most resident memory, in MiB, of any child that runs this Python module in that time."""

    def peak(member):
        return _holdings(member)["peak"] if module.encode() in _read(f"/proc/{member}/cmdline") else 0

    peaks, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        peaks += _of_each(pid, peak)
        time.sleep(0.01)
    assert max(peaks), f"no child ran {module}"
    return max(peaks)


def _of_each(pid, measure):
    """A child may end while it is read. The process itself must not."""
    results = []
    for member in family(pid):
        try:
            results.append(measure(member))
        except OSError:
            if member == pid and not os.path.exists(f"/proc/{pid}"):
                raise
    return results


def _read(path):
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _stat(name):
    """The fields from the state on."""
    return _read(f"/proc/{name}/stat").rpartition(b")")[2].split()


def _cpu_seconds(pid):
    """From its CPU clock, as clock_getcpuclockid(3) names it: ticks are too coarse for an idle process."""
    of_the_dead = sum(map(int, _stat(pid)[13:15])) / os.sysconf("SC_CLK_TCK")
    return time.clock_gettime(~pid << 3 | 2) + of_the_dead


def _holdings(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    descriptors = watches = 0
    for entry in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            watches += entry.read_text().count("inotify wd:")
            descriptors += 1

    def mebibytes(*keys):
        return sum(int(status.get(key, "0").split()[0]) for key in keys) / 1024

    return {
        "resident": mebibytes("VmRSS"),
        "peak": mebibytes("VmHWM"),
        "anonymous": mebibytes("RssAnon", "VmSwap"),
        "descriptors": descriptors,
        "watches": watches,
    }


def clocks(cpu, directory):
    """In seconds: the time, how long that CPU has been idle, and the CPU time of a v2 cgroup."""
    ticks = next(line for line in _read("/proc/stat").splitlines() if line.startswith(b"cpu%d " % cpu))
    idle = sum(map(int, ticks.split()[4:6])) / os.sysconf("SC_CLK_TCK")
    usage = dict(line.split() for line in _read(f"{directory}/cpu.stat").splitlines())[b"usage_usec"]
    return time.monotonic(), idle, int(usage) / 1e6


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
