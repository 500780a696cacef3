#!/usr/bin/python3 -IS
"""A stand-in for nvidia-container-runtime-hook: install it under that name.

Like the real one, it mounts the nodes and edits the device cgroup behind the engine's back.
It shares no code with the reconciler, so that the two cannot agree on a mistake.
"""

import ctypes
import glob
import json
import os
import re
import struct
import sys

CONFIG = "/etc/nvidia-container-runtime/config.toml"

CLONE_NEWNS = 0x20000
MS_RDONLY, MS_NOSUID, MS_NOEXEC, MS_REMOUNT, MS_BIND = 1, 2, 8, 32, 4096

SYS_BPF = {"x86_64": 321, "aarch64": 280}[os.uname().machine]
PROG_LOAD, PROG_ATTACH, PROG_DETACH, PROG_GET_FD_BY_ID, OBJ_GET_INFO_BY_FD, PROG_QUERY = 5, 8, 9, 13, 15, 16
PROG_TYPE_CGROUP_DEVICE, CGROUP_DEVICE, F_ALLOW_MULTI = 15, 6, 2
DEV_CHAR, ACC_READ_WRITE = 2, 6
LDX_W, AND32_K, RSH32_K, MOV32_X, MOV32_K, JNE_K, JNE_X, EXIT = 0x61, 0x54, 0x74, 0xBC, 0xB4, 0x55, 0x5D, 0x95

libc = ctypes.CDLL(None, use_errno=True)


def read(path):
    with open(path) as file:
        return file.read()


def checked(result, what):
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")
    return result


def gpus_in_pci_order():
    for path in sorted(glob.glob("/proc/driver/nvidia/gpus/*/information")):
        fields = (line.partition(":") for line in read(path).splitlines())
        yield {key: value.strip() for key, _, value in fields}


def minors(request):
    gpus = list(gpus_in_pci_order())
    known = {"all": [gpu["Device Minor"] for gpu in gpus], "none": []}
    for index, gpu in enumerate(gpus):
        bus = gpu["Bus Location"]
        for name in (str(index), gpu.get("GPU UUID", bus), bus, "0000" + bus):
            known[name.lower()] = [gpu["Device Minor"]]
    for name in request.split(","):
        if name.lower() not in known:
            sys.exit(f"nvidia-container-cli: device error: {name}: unknown device")
        yield from known[name.lower()]


def requested_nodes(env):
    legacy_image = "CUDA_VERSION" in env and "NVIDIA_REQUIRE_CUDA" not in env
    request = env.get("NVIDIA_VISIBLE_DEVICES", "all" if legacy_image else "")
    if request in ("", "void"):
        return []
    default = "all" if legacy_image else "utility,compute"
    capabilities = set((env.get("NVIDIA_DRIVER_CAPABILITIES") or default).split(","))
    optional = []
    if capabilities & {"all", "compute", "video"}:
        optional += ["/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"]
    if capabilities & {"all", "display"}:
        optional += ["/dev/nvidia-modeset"]
    gpus = [f"/dev/nvidia{minor}" for minor in dict.fromkeys(minors(request))]
    return ["/dev/nvidiactl", *filter(os.path.exists, optional), *gpus]


def mount_nodes(pid, rootfs, nodes):
    """Prestart hooks run before pivot_root, so the host's /dev is still in the container's namespace."""
    home = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    checked(libc.setns(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY), CLONE_NEWNS), "setns")
    for node in nodes:
        target = os.fsencode(rootfs + node)
        if not os.path.exists(target):
            os.close(os.open(target, os.O_CREAT | os.O_WRONLY, 0o644))
        checked(libc.mount(os.fsencode(node), target, None, MS_BIND, None), f"mount {node}")
        flags = MS_BIND | MS_REMOUNT | MS_RDONLY | MS_NOSUID | MS_NOEXEC
        checked(libc.mount(None, target, None, flags, None), f"remount {node}")
    checked(libc.setns(home, CLONE_NEWNS), "setns")


def bpf(command, layout, *fields):
    attr = ctypes.create_string_buffer(struct.pack(layout, *fields), 256)
    return checked(libc.syscall(SYS_BPF, command, attr, len(attr)), f"bpf command {command}"), attr


def attached_programs(cgroup):
    ids = (ctypes.c_uint32 * 64)()
    _, attr = bpf(PROG_QUERY, "=IIIIQI", cgroup, CGROUP_DEVICE, 0, 0, ctypes.addressof(ids), len(ids))
    (count,) = struct.unpack_from("=I", attr, 24)
    return [bpf(PROG_GET_FD_BY_ID, "=I", number)[0] for number in ids[:count]]


def instructions(program):
    code = ctypes.create_string_buffer(1 << 16)
    info = ctypes.create_string_buffer(struct.pack("=20xI8xQ", len(code), ctypes.addressof(code)), 40)
    bpf(OBJ_GET_INFO_BY_FD, "=IIQ", program, len(info), ctypes.addressof(info))
    return code.raw[: struct.unpack_from("=I", info, 20)[0]]


def load(code):
    text, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"Apache")
    pointers = ctypes.addressof(text), ctypes.addressof(licence)
    return bpf(PROG_LOAD, "=IIQQ", PROG_TYPE_CGROUP_DEVICE, len(code) // 8, *pointers)[0]


def prefix(numbers):
    program = [
        (LDX_W, 2, 1, 0, 0),  # r2: type
        (AND32_K, 2, 0, 0, 0xFFFF),
        (LDX_W, 3, 1, 0, 0),  # r3: access
        (RSH32_K, 3, 0, 0, 16),
        (LDX_W, 4, 1, 4, 0),  # r4: major
        (LDX_W, 5, 1, 8, 0),  # r5: minor
    ]
    for major, minor in numbers:
        program += [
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


def grant_v2(directory, numbers):
    cgroup = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    old = attached_programs(cgroup)
    new = [load(prefix(numbers) + instructions(program)) for program in old]
    for program in old:
        bpf(PROG_DETACH, "=III", cgroup, program, CGROUP_DEVICE)
    for program in new:
        bpf(PROG_ATTACH, "=IIII", cgroup, program, CGROUP_DEVICE, F_ALLOW_MULTI)


def grant_v1(directory, numbers):
    for major, minor in numbers:
        with open(f"{directory}/devices.allow", "w") as file:
            file.write(f"c {major}:{minor} rw")


def grant(pid, nodes):
    numbers = [(os.major(rdev), os.minor(rdev)) for rdev in (os.stat(node).st_rdev for node in nodes)]
    paths = dict(line.split(":", 2)[1:] for line in read(f"/proc/{pid}/cgroup").splitlines())
    if os.path.exists("/sys/fs/cgroup/cgroup.controllers"):
        grant_v2("/sys/fs/cgroup" + paths[""], numbers)
    else:
        grant_v1("/sys/fs/cgroup/devices" + paths["devices"], numbers)


def main():
    if sys.argv[-1] in ("poststart", "poststop"):
        return
    state = json.load(sys.stdin)
    spec = json.loads(read(os.path.join(state["bundle"], "config.json")))
    nodes = requested_nodes(dict(entry.partition("=")[::2] for entry in spec["process"].get("env", [])))
    if not nodes:
        return
    mount_nodes(state["pid"], os.path.join(state["bundle"], spec["root"]["path"]), nodes)
    if not (os.path.exists(CONFIG) and re.search(r"(?m)^\s*no-cgroups\s*=\s*true", read(CONFIG))):
        grant(state["pid"], nodes)


if __name__ == "__main__":
    main()
