"""The least that a repairer in Python can do: one cgroup, known devices, no checks, no log.

    floor.py inotify|PERIOD DIRECTORY MAJOR:MINOR...

It repairs on the first event, or every PERIOD seconds.
"""

import ctypes
import os
import struct
import sys
import time

IN_MODIFY, IN_CLOSE_NOWRITE = 0x2, 0x10
SYS_BPF = {"x86_64": 321, "aarch64": 280}[os.uname().machine]
PROG_LOAD, PROG_ATTACH, PROG_DETACH, PROG_GET_FD_BY_ID, OBJ_GET_INFO_BY_FD, PROG_QUERY = 5, 8, 9, 13, 15, 16
PROG_TYPE_CGROUP_DEVICE, CGROUP_DEVICE, F_ALLOW_MULTI, F_REPLACE = 15, 6, 2, 4
LDX_W, JNE_K, MOV_K, EXIT = 0x61, 0x55, 0xB7, 0x95

libc = ctypes.CDLL(None, use_errno=True)


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class V1:
    def __init__(self, directory, devices):
        self.watch = f"{directory}/devices.deny", IN_MODIFY
        self._allow = os.open(f"{directory}/devices.allow", os.O_WRONLY)
        self._rules = [f"c {device} rwm".encode() for device in devices]

    def repair(self):
        for rule in self._rules:
            os.write(self._allow, rule)


class V2:
    """Replaces each new program by a copy with the devices in front."""

    def __init__(self, directory, devices):
        self.watch = directory, IN_CLOSE_NOWRITE
        self._cgroup = os.open(directory, os.O_PATH)
        program = [(LDX_W, 0x12, 4, 0), (LDX_W, 0x13, 8, 0)]  # r2: major, r3: minor
        for major, minor in (map(int, device.split(":")) for device in devices):
            program += [(JNE_K, 2, 3, major), (JNE_K, 3, 2, minor), (MOV_K, 0, 0, 1), (EXIT, 0, 0, 0)]
        prefix = b"".join(struct.pack("<BBhi", *instruction) for instruction in program)
        self._code, self._prefix_size = ctypes.create_string_buffer(prefix, 1 << 16), len(prefix)
        self._attr, self._info = ctypes.create_string_buffer(128), ctypes.create_string_buffer(40)
        self._ids, self._licence = (ctypes.c_uint32 * 64)(), ctypes.create_string_buffer(b"GPL")
        self._known, self._copy = set(self._attached()), None

    def _bpf(self, command, layout, *fields):
        self._attr.raw = struct.pack(layout, *fields).ljust(128, b"\0")
        return checked(libc.syscall(SYS_BPF, command, self._attr, 128))

    def _attached(self):
        self._bpf(PROG_QUERY, "=IIIIQI", self._cgroup, CGROUP_DEVICE, 0, 0, ctypes.addressof(self._ids), 64)
        return self._ids[: struct.unpack_from("=I", self._attr, 24)[0]]

    def _describe(self, program):
        """Its id and size. Its instructions land behind the prefix."""
        room, address = len(self._code) - self._prefix_size, ctypes.addressof(self._code) + self._prefix_size
        self._info.raw = struct.pack("=20xI8xQ", room, address)
        self._bpf(OBJ_GET_INFO_BY_FD, "=IIQ", program, 40, ctypes.addressof(self._info))
        return struct.unpack_from("=4xI12xI", self._info)

    def repair(self):
        for number in self._attached():
            if number in self._known:
                continue
            old = self._bpf(PROG_GET_FD_BY_ID, "=I", number)
            count = (self._prefix_size + self._describe(old)[1]) // 8
            pointers = ctypes.addressof(self._code), ctypes.addressof(self._licence)
            new = self._bpf(PROG_LOAD, "=IIQQ", PROG_TYPE_CGROUP_DEVICE, count, *pointers)
            self._bpf(PROG_ATTACH, "=IIIII", self._cgroup, new, CGROUP_DEVICE, F_ALLOW_MULTI | F_REPLACE, old)
            # The outage is over. Copies would pile up to the kernel's limit of 64.
            os.close(old)
            self._known.add(self._describe(new)[0])
            if self._copy:
                self._bpf(PROG_DETACH, "=III", self._cgroup, self._copy, CGROUP_DEVICE)
                os.close(self._copy)
            self._copy = new


def main(mode, directory, *devices):
    cgroup = (V1 if os.path.exists(f"{directory}/devices.deny") else V2)(directory, devices)
    if mode == "inotify":
        events = checked(libc.inotify_init())
        checked(libc.inotify_add_watch(events, os.fsencode(cgroup.watch[0]), cgroup.watch[1]))
    print("ready", flush=True)
    while True:
        if mode == "inotify":
            os.read(events, 4096)
        else:
            time.sleep(float(mode))
        cgroup.repair()


if __name__ == "__main__":
    main(*sys.argv[1:])
