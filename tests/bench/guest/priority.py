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
    with contextlib.suppress(FileNotFoundError), open("/proc/self/autogroup", "r+") as group:
        group.write(str(nice))


if __name__ == "__main__":
    assume(int(sys.argv[1]))
    os.execvp(sys.argv[2], sys.argv[2:])
