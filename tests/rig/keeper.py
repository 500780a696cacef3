"""Owns a rig's cgroups and namespaces, and removes them when its standard input closes.

It is a process of its own, so that a test run that is killed still leaves nothing behind.

    keeper.py CGROUP[:CGROUP...] COMMAND...

It prints the host's PID of COMMAND, which is PID 1 of the new namespaces, once that has printed a line.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

UNSHARE = ["unshare", "--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup", "--kill-child"]


def make(cgroup):
    cgroup.mkdir()
    if not (cgroup / "cgroup.controllers").exists():
        for name in ("cpuset.cpus", "cpuset.mems"):
            if (cgroup / name).exists():
                (cgroup / name).write_text((cgroup.parent / name).read_text())


def members(cgroup):
    return [int(pid) for pid in (cgroup / "cgroup.procs").read_text().split()]


def remove(cgroups):
    """Kills what runs in these trees, which hold only the rig's processes, and removes them."""
    deadline = time.monotonic() + 60
    while left := [Path(path) for top in cgroups for path, _, _ in os.walk(top, topdown=False)]:
        if time.monotonic() > deadline:
            sys.exit(f"could not remove {left[0]}")
        for cgroup in left:
            with contextlib.suppress(OSError):
                for pid in members(cgroup):
                    os.kill(pid, signal.SIGKILL)
                if (cgroup / "freezer.state").exists():
                    (cgroup / "freezer.state").write_text("THAWED")
                cgroup.rmdir()
        time.sleep(0.01)


def keep(cgroups, command):
    def join():
        for cgroup in cgroups:
            (cgroup / "cgroup.procs").write_text("0")

    unshare = subprocess.Popen(
        UNSHARE + command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, preexec_fn=join
    )
    if not unshare.stdout.readline():
        sys.exit("the rig did not boot")
    init = int(subprocess.check_output(["pgrep", "--parent", str(unshare.pid)]))
    # Back to where it came from: systemd wants the root of its tree to itself.
    for cgroup in cgroups:
        (cgroup.parent / "cgroup.procs").write_text(str(unshare.pid))
    try:
        print(init, flush=True)
        sys.stdin.read(1)
    finally:
        if unshare.poll() is None:
            os.kill(init, signal.SIGKILL)
        # A stopped or frozen process holds this up; remove() deals with those.
        with contextlib.suppress(subprocess.TimeoutExpired):
            unshare.wait(1)


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    made = []
    try:
        for cgroup in map(Path, sys.argv[1].split(":")):
            make(cgroup)
            made.append(cgroup)
        keep(made, sys.argv[2:])
    finally:
        remove(made)
    with contextlib.suppress(ChildProcessError):
        os.wait()


if __name__ == "__main__":
    main()
