#!/usr/bin/python3 -IS
"""Runs the real nvidia-container-cli in a rig, where it is installed under that name.

It first hides the two ways in which a rig is unlike a node: no driver has made /proc/driver/nvidia in the
container's procfs, and a hybrid host's v1 hierarchies show in /proc/PID/cgroup on a v2 rig.
"""

import os
import sys

sys.path.insert(0, "/opt/rig")

from standins.mounts import BIND, CLONE_NEWNS, Mounts
from standins.system import checked, libc, read

REC, SLAVE = 1 << 14, 1 << 19


def hide_v1_hierarchies(pid):
    lines = read(f"/proc/{pid}/cgroup").splitlines(keepends=True)
    copy = f"/run/rig/cgroup-of-{pid}"
    with open(copy, "w") as file:
        file.writelines(line for line in lines if line.startswith("0::"))
    checked(libc.unshare(CLONE_NEWNS), "unshare")
    checked(libc.mount(None, b"/", None, REC | SLAVE, None), "mount")
    checked(libc.mount(os.fsencode(copy), os.fsencode(f"/proc/{pid}/cgroup"), None, BIND, None), "mount")


def main(arguments):
    if "configure" in arguments:
        (pid,) = (argument.removeprefix("--pid=") for argument in arguments if argument.startswith("--pid="))
        Mounts(pid, arguments[-1]).show_driver()
        if os.path.exists("/sys/fs/cgroup/cgroup.controllers"):
            hide_v1_hierarchies(pid)
    # The kernel is the host's, so no module may be loaded.
    arguments = [argument for argument in arguments if argument != "--load-kmods"]
    os.execv("/usr/bin/nvidia-container-cli.real", ["nvidia-container-cli", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
