"""The bpf(2) commands that device programs need. Each raises OSError."""

import ctypes
import errno
import os
import re
import resource
import struct
from array import array
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import NamedTuple

SYS_BPF = {"x86_64": 321, "aarch64": 280}.get(os.uname().machine)

BPF_PROG_LOAD = 5
BPF_PROG_ATTACH = 8
BPF_PROG_DETACH = 9
BPF_PROG_GET_FD_BY_ID = 13
BPF_OBJ_GET_INFO_BY_FD = 15
BPF_PROG_QUERY = 16

BPF_PROG_TYPE_CGROUP_DEVICE = 15
BPF_CGROUP_DEVICE = 6
BPF_F_ALLOW_MULTI = 2
BPF_F_REPLACE = 4
BPF_F_QUERY_EFFECTIVE = 1
BPF_CGROUP_MAX_PROGS = 64

MAX_PROGRAM_BYTES = 8 * 65536
LOAD_ATTEMPTS = 5  # as in libbpf

_CAPABILITIES = {"CAP_SYS_ADMIN": 21, "CAP_NET_ADMIN": 12}
_LAST_KERNEL_WITH_MEMLOCK = (5, 10)

# Kernels 6.17 to 7.1 write past a bpf_attr shorter than 64 bytes.
_ATTR_SIZE = 128

# The members of union bpf_attr, with the kernel's field names.
_QUERY = struct.Struct("=IIIIQI")  # target_fd attach_type query_flags attach_flags prog_ids prog_cnt
_LOAD = struct.Struct("=IIQQ24x16s")  # prog_type insn_cnt insns license ... prog_name
_ATTACH = struct.Struct("=IIIII")  # target_fd attach_bpf_fd attach_type attach_flags replace_bpf_fd
_GET_ID = struct.Struct("=I")  # prog_id
_GET_INFO = struct.Struct("=IIQ")  # bpf_fd info_len info
# struct bpf_prog_info: ... xlated_prog_len ... xlated_prog_insns load_time ... name
_PROG_INFO = struct.Struct("=20xI8xQQ16x16s")

_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype = ctypes.c_long
_syscall.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_long)
_Attr = ctypes.c_char * _ATTR_SIZE
_Ids = ctypes.c_uint32 * 1024
_LICENSE = ctypes.create_string_buffer(b"GPL")


class Info(NamedTuple):
    name: str
    load_time: int
    code: bytes


def _bpf(
    command: int, layout: struct.Struct, *fields: int | bytes
) -> tuple[int, "ctypes.Array[ctypes.c_char]"]:
    if SYS_BPF is None:
        raise OSError(errno.ENOSYS, f"bpf(2) is supported on x86-64 and arm64, not {os.uname().machine}")
    attr = _Attr()
    layout.pack_into(attr, 0, *fields)
    result: int = _syscall(SYS_BPF, command, attr, _ATTR_SIZE)
    if result < 0:
        code = ctypes.get_errno()
        cause = _why_refused(command) if code == errno.EPERM else ""
        raise OSError(code, os.strerror(code) + (f" ({cause})" if cause else ""))
    return result, attr


def _why_refused(command: int) -> str:
    """The kernel answers EPERM both for a missing capability and for too little locked memory."""
    if missing := _missing_capabilities():
        return f"the reconciler runs without {' and '.join(missing)}"
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    kernel = tuple(map(int, re.findall(r"[0-9]+", os.uname().release)[:2]))
    if command == BPF_PROG_LOAD and limit != resource.RLIM_INFINITY and kernel <= _LAST_KERNEL_WITH_MEMLOCK:
        return (
            "this kernel counts all of root's BPF programs against the locked-memory limit of "
            f"{limit // 1024} KiB; raise `ulimit -l`, or give the reconciler CAP_SYS_RESOURCE"
        )
    return ""


def _missing_capabilities() -> list[str]:
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"CapEff:"):
                held = int(line.split()[1], 16)
                return [name for name, bit in _CAPABILITIES.items() if not held >> bit & 1]
    return []


class _Program(int):
    """A program's descriptor, which a `with` block closes."""

    def __enter__(self) -> int:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self)


def query(cgroup: int, *, effective: bool = False) -> tuple[tuple[int, ...], int]:
    """The ids of the device programs on a cgroup, and the flags they were attached with."""
    ids = _Ids()
    flags = BPF_F_QUERY_EFFECTIVE if effective else 0
    _, attr = _bpf(
        BPF_PROG_QUERY, _QUERY, cgroup, BPF_CGROUP_DEVICE, flags, 0, ctypes.addressof(ids), len(ids)
    )
    *_, attach_flags, _, count = _QUERY.unpack_from(attr)
    return tuple(ids[:count]), attach_flags


def opened(program_id: int) -> AbstractContextManager[int]:
    return _Program(_bpf(BPF_PROG_GET_FD_BY_ID, _GET_ID, program_id)[0])


def loaded(code: bytes, name: str) -> AbstractContextManager[int]:
    insns = array("B", code)
    fields = (len(code) // 8, insns.buffer_info()[0], ctypes.addressof(_LICENSE), name.encode())
    load = partial(_bpf, BPF_PROG_LOAD, _LOAD, BPF_PROG_TYPE_CGROUP_DEVICE, *fields)
    for _ in range(LOAD_ATTEMPTS - 1):
        with suppress(BlockingIOError):  # the verifier gives up if a signal is pending (commit c3494801cd17)
            return _Program(load()[0])
    return _Program(load()[0])


def info(program: int, room: int = 4096) -> Info:
    """A program's name, load time and translated instructions."""
    insns, record = array("B", bytes(room)), _Attr()
    _PROG_INFO.pack_into(record, 0, room, insns.buffer_info()[0], 0, b"")
    _bpf(BPF_OBJ_GET_INFO_BY_FD, _GET_INFO, program, _PROG_INFO.size, ctypes.addressof(record))
    size, pointer, load_time, name = _PROG_INFO.unpack_from(record)
    # Under bpf_jit_harden=2 the call succeeds, zeroes the pointer and fills in nothing
    # (bpf_prog_get_info_by_fd in kernel/bpf/syscall.c).
    if not size or not pointer:
        raise OSError(errno.EACCES, "the kernel hides the program's instructions")
    if size > MAX_PROGRAM_BYTES:
        raise OSError(errno.E2BIG, f"the program has more than {MAX_PROGRAM_BYTES // 8} instructions")
    if size > room:
        return info(program, size)
    return Info(name.rstrip(b"\0").decode("ascii", "replace"), load_time, insns[:size].tobytes())


def attach(cgroup: int, program: int, flags: int = BPF_F_ALLOW_MULTI, replace: int = 0) -> None:
    _bpf(BPF_PROG_ATTACH, _ATTACH, cgroup, program, BPF_CGROUP_DEVICE, flags, replace)


def detach(cgroup: int, program: int) -> None:
    _bpf(BPF_PROG_DETACH, _ATTACH, cgroup, program, BPF_CGROUP_DEVICE, 0, 0)


def raise_limits() -> None:
    """Before 5.11 programs count against RLIMIT_MEMLOCK. Each GPU container also holds a few descriptors."""
    for limit in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE):
        hard = resource.getrlimit(limit)[1]
        with suppress(OSError, ValueError):
            resource.setrlimit(limit, (hard, hard))
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
