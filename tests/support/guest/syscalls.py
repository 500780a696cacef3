"""bpf(2), as a cgroup's owner uses it."""

import contextlib
import ctypes
import os
import struct

SYS_BPF = {"x86_64": 321, "aarch64": 280}[os.uname().machine]
DEVICE = 6
EXCLUSIVE, OVERRIDE, MULTI = 0, 1, 2

_libc = ctypes.CDLL(None, use_errno=True)


def _bpf(command, fields):
    attr = ctypes.create_string_buffer(fields, 256)
    result = _libc.syscall(SYS_BPF, command, attr, len(attr))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result, attr


@contextlib.contextmanager
def _directory(path, flags=os.O_RDONLY):
    fd = os.open(path, flags | os.O_DIRECTORY)
    try:
        yield fd
    finally:
        os.close(fd)


def load(code, name=""):
    insns, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"GPL")
    pointers = ctypes.addressof(insns), ctypes.addressof(licence)
    return _bpf(5, struct.pack("=IIQQ24x16s4xI", 15, len(code) // 8, *pointers, name.encode(), DEVICE))[0]


def attach(path, program, flags=MULTI, opened=os.O_RDONLY):
    with _directory(path, opened) as cgroup:
        _bpf(8, struct.pack("=IIII", cgroup, program, DEVICE, flags))


def detach(path, program, opened=os.O_RDONLY):
    with _directory(path, opened) as cgroup:
        _bpf(9, struct.pack("=III", cgroup, program, DEVICE))


def detach_by_id(path, number, opened=os.O_RDONLY):
    with contextlib.suppress(FileNotFoundError):  # the reconciler has just replaced it
        program = _bpf(13, struct.pack("=I", number))[0]
        try:
            detach(path, program, opened)
        finally:
            os.close(program)


def link(path, program):
    with _directory(path) as cgroup:
        return _bpf(28, struct.pack("=III", program, cgroup, DEVICE))[0]


def attached(path):
    """The ids on a cgroup. It raises no event."""
    ids = (ctypes.c_uint32 * 64)()
    with _directory(path, os.O_PATH) as cgroup:
        _, attr = _bpf(16, struct.pack("=IIIIQI", cgroup, DEVICE, 0, 0, ctypes.addressof(ids), len(ids)))
    return ids[: struct.unpack_from("=I", attr, 24)[0]]
