"""Edits a container's device cgroup behind its engine's back, as libnvidia-container does."""

import ctypes
import os
import struct

from .system import checked, libc, read

SYS_BPF = {"x86_64": 321, "aarch64": 280}[os.uname().machine]
PROG_LOAD, PROG_ATTACH, PROG_DETACH, PROG_GET_FD_BY_ID, OBJ_GET_INFO_BY_FD, PROG_QUERY = 5, 8, 9, 13, 15, 16
PROG_TYPE_CGROUP_DEVICE, CGROUP_DEVICE, F_ALLOW_MULTI = 15, 6, 2
DEV_CHAR, ACC_READ_WRITE = 2, 6
LDX_W, LDX_H, AND32_K, RSH32_K, MOV32_X, MOV32_K = 0x61, 0x69, 0x54, 0x74, 0xBC, 0xB4
JNE_K, JNE_X, EXIT = 0x55, 0x5D, 0x95


def bpf(command, layout, *fields):
    attr = ctypes.create_string_buffer(struct.pack(layout, *fields), 256)
    return checked(libc.syscall(SYS_BPF, command, attr, len(attr)), f"bpf command {command}"), attr


def attached_programs(cgroup):
    ids = (ctypes.c_uint32 * 64)()
    _, attr = bpf(PROG_QUERY, "=IIIIQI", cgroup, CGROUP_DEVICE, 0, 0, ctypes.addressof(ids), len(ids))
    (count,) = struct.unpack_from("=I", attr, 24)
    return [bpf(PROG_GET_FD_BY_ID, "=I", number)[0] for number in ids[:count]]


def instructions(program):
    code = ctypes.create_string_buffer(1 << 18)
    info = ctypes.create_string_buffer(struct.pack("=20xI8xQ", len(code), ctypes.addressof(code)), 40)
    bpf(OBJ_GET_INFO_BY_FD, "=IIQ", program, len(info), ctypes.addressof(info))
    return code[: struct.unpack_from("=I", info, 20)[0]]


def load(code):
    text, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"Apache")
    pointers = ctypes.addressof(text), ctypes.addressof(licence)
    return bpf(PROG_LOAD, "=IIQQ", PROG_TYPE_CGROUP_DEVICE, len(code) // 8, *pointers)[0]


def block(major, minor):
    """The real hook patches for one device at a time, so each block reads the context again."""
    program = [
        (LDX_H, 2, 1, 0, 0),  # r2: type
        (LDX_W, 3, 1, 0, 0),  # r3: access
        (RSH32_K, 3, 0, 0, 16),
        (LDX_W, 4, 1, 4, 0),  # r4: major
        (LDX_W, 5, 1, 8, 0),  # r5: minor
        (JNE_K, 2, 0, 7, DEV_CHAR),
        (MOV32_X, 6, 3, 0, 0),
        (AND32_K, 6, 0, 0, ACC_READ_WRITE),
        (JNE_X, 6, 3, 4, 0),
        (JNE_K, 4, 0, 3, major),
        (JNE_K, 5, 0, 2, minor),
        (MOV32_K, 0, 0, 0, 1),
        (EXIT, 0, 0, 0, 0),
    ]
    return b"".join(struct.pack("<BBhi", op, src << 4 | dst, off, imm) for op, dst, src, off, imm in program)


def prefix(numbers):
    """The device that was granted last comes first."""
    return b"".join(block(*number) for number in reversed(numbers))


def grant_v2(directory, numbers):
    """Swaps every program for a patched copy. Between the two steps the cgroup has no filter."""
    cgroup = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    old = attached_programs(cgroup)
    # With no program to patch, the real hook ends its own with a bare exit, which the verifier refuses.
    bodies = [instructions(program) for program in old] or [struct.pack("<BBhi", EXIT, 0, 0, 0)]
    new = [load(prefix(numbers) + body) for body in bodies]
    for program in old:
        bpf(PROG_DETACH, "=III", cgroup, program, CGROUP_DEVICE)
    for program in new:
        bpf(PROG_ATTACH, "=IIII", cgroup, program, CGROUP_DEVICE, F_ALLOW_MULTI)
    for descriptor in (cgroup, *old, *new):
        os.close(descriptor)


def grant_v1(directory, numbers):
    for major, minor in numbers:
        with open(f"{directory}/devices.allow", "w") as file:
            file.write(f"c {major}:{minor} rw")


def grant(pid, numbers):
    paths = dict(line.split(":", 2)[1:] for line in read(f"/proc/{pid}/cgroup").splitlines())
    if os.path.exists("/sys/fs/cgroup/cgroup.controllers"):
        grant_v2("/sys/fs/cgroup" + paths[""], numbers)
    else:
        grant_v1("/sys/fs/cgroup/devices" + paths["devices"], numbers)
