"""The program that probe.py runs. It takes the descriptors of a cgroup and of device nodes.

It joins the cgroup, and writes one byte for each node: 1 if it may be opened, and otherwise 0.
"""

import os
import sys

CLONE_NEWCGROUP = 0x02000000


def join(cgroup: int) -> None:
    os.write(os.open("cgroup.procs", os.O_WRONLY, dir_fd=cgroup), b"0")


def main(cgroup: int, *nodes: int) -> None:
    try:
        join(cgroup)
    except FileNotFoundError:
        import ctypes

        # Under nsdelegate a pod's process cannot leave its cgroup namespace (cgroups(7)).
        ctypes.CDLL(None).setns(os.open("/proc/1/ns/cgroup", os.O_RDONLY), CLONE_NEWCGROUP)
        join(cgroup)
    os.write(1, bytes(os.access(f"/proc/self/fd/{node}", os.R_OK | os.W_OK) for node in nodes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
