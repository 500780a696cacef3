#!/usr/bin/python3 -IS
"""Prints the ids of the device programs attached to a cgroup. It runs in the rig."""

import ctypes
import os
import struct
import sys

SYS_BPF = {"x86_64": 321, "aarch64": 280}[os.uname().machine]
PROG_QUERY, CGROUP_DEVICE = 16, 6

if __name__ == "__main__":
    # O_PATH raises no inotify event.
    cgroup = os.open(sys.argv[1], os.O_PATH)
    ids = (ctypes.c_uint32 * 64)()
    query = struct.pack("=IIIIQI", cgroup, CGROUP_DEVICE, 0, 0, ctypes.addressof(ids), len(ids))
    attr = ctypes.create_string_buffer(query, 256)
    if ctypes.CDLL(None, use_errno=True).syscall(SYS_BPF, PROG_QUERY, attr, len(attr)):
        sys.exit(os.strerror(ctypes.get_errno()))
    print(*ids[: struct.unpack_from("=I", attr, 24)[0]])
