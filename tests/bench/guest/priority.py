"""Gives a process a nice level that counts against every other process.

    priority.py NICE COMMAND...

Where the kernel groups processes by session (autogroup), a nice level counts only within one session, and
the session's share is split between CPUs: busy probers would starve a repairer of the same session.
"""

import contextlib
import os
import sys


def assume(nice):
    os.setsid()
    os.setpriority(os.PRIO_PROCESS, 0, nice)
    weigh_session("self", nice)


def weigh_session(pid, nice):
    with contextlib.suppress(FileNotFoundError), open(f"/proc/{pid}/autogroup", "r+") as group:
        group.write(str(nice))


def decider(pid):
    """What sets the share of the CPU that a unit's process gets against containers, on v2."""
    paths = dict(line.split(":", 2)[1:] for line in _read(f"/proc/{pid}/cgroup").splitlines())
    if os.path.exists(f"/sys/fs/cgroup{paths['']}/cpu.weight"):
        return "CPUWeight="
    return "autogroups" if _read("/proc/sys/kernel/sched_autogroup_enabled") == "1\n" else "Nice="


def _read(path):
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        return file.read()
    return ""


if __name__ == "__main__":
    assume(int(sys.argv[1]))
    os.execvp(sys.argv[2], sys.argv[2:])
