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

from reconciler.base import capabilities

SYS_BPF = {"x86_64": 321, "aarch64": 280}.get(os.uname().machine)

BPF_MAP_CREATE = 0
BPF_MAP_LOOKUP_ELEM = 1
BPF_MAP_UPDATE_ELEM = 2
BPF_MAP_DELETE_ELEM = 3
BPF_PROG_LOAD = 5
BPF_PROG_ATTACH = 8
BPF_PROG_DETACH = 9
BPF_PROG_GET_FD_BY_ID = 13
BPF_OBJ_GET_INFO_BY_FD = 15
BPF_PROG_QUERY = 16
BPF_LINK_CREATE = 28

BPF_MAP_TYPE_HASH = 1
BPF_MAP_TYPE_ARRAY = 2
BPF_MAP_TYPE_LRU_HASH = 9
BPF_MAP_TYPE_RINGBUF = 27
BPF_F_NO_PREALLOC = 1

BPF_PROG_TYPE_CGROUP_DEVICE = 15
BPF_CGROUP_DEVICE = 6
BPF_F_ALLOW_MULTI = 2
BPF_F_REPLACE = 4
BPF_F_QUERY_EFFECTIVE = 1
BPF_CGROUP_MAX_PROGS = 64

MAX_PROGRAM_BYTES = 8 * 65536
LOAD_ATTEMPTS = 5  # as in libbpf

_LAST_KERNEL_WITH_MEMLOCK = (5, 10)

# Kernels 6.17 to 7.1 write past a bpf_attr shorter than 64 bytes.
_ATTR_SIZE = 128

# The members of union bpf_attr, with the kernel's field names.
_QUERY = struct.Struct("=IIIIQI")  # target_fd attach_type query_flags attach_flags prog_ids prog_cnt
_LOAD = struct.Struct("=IIQQ24x16s4xI")  # prog_type insn_cnt insns license ... prog_name expected_attach_type
_MAP_CREATE = struct.Struct("=IIIII")  # map_type key_size value_size max_entries map_flags
_ELEMENT = struct.Struct("=I4xQQ")  # map_fd key value
_LINK_CREATE = struct.Struct("=III")  # prog_fd target_fd attach_type
_ATTACH = struct.Struct("=IIIII")  # target_fd attach_bpf_fd attach_type attach_flags replace_bpf_fd
_GET_ID = struct.Struct("=I")  # prog_id
_GET_INFO = struct.Struct("=IIQ")  # bpf_fd info_len info
# struct bpf_prog_info: ... xlated_prog_len ... xlated_prog_insns load_time ... name
_PROG_INFO = struct.Struct("=20xI8xQQ16x16s")
_PROG_TAG = struct.Struct("=8x8s")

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
    if missing := capabilities.lacking("CAP_SYS_ADMIN", "CAP_NET_ADMIN"):
        return f"the reconciler runs without {' and '.join(missing)}"
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    kernel = tuple(map(int, re.findall(r"[0-9]+", os.uname().release)[:2]))
    if command == BPF_PROG_LOAD and limit != resource.RLIM_INFINITY and kernel <= _LAST_KERNEL_WITH_MEMLOCK:
        return (
            "this kernel counts all of root's BPF programs against the locked-memory limit of "
            f"{limit // 1024} KiB; raise `ulimit -l`, or give the reconciler CAP_SYS_RESOURCE"
        )
    return ""


class _Descriptor(int):
    """A descriptor that a `with` block closes."""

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
    return _Descriptor(_bpf(BPF_PROG_GET_FD_BY_ID, _GET_ID, program_id)[0])


def loaded(code: bytes, name: str, *, reads_verdict: bool = False) -> AbstractContextManager[int]:
    """Only a program that declares its attach type may call bpf_get_retval (cgroup_common_func_proto)."""
    insns = array("B", code)
    fields = (len(code) // 8, insns.buffer_info()[0], ctypes.addressof(_LICENSE), name.encode())
    attach_type = BPF_CGROUP_DEVICE if reads_verdict else 0
    load = partial(_bpf, BPF_PROG_LOAD, _LOAD, BPF_PROG_TYPE_CGROUP_DEVICE, *fields, attach_type)
    for _ in range(LOAD_ATTEMPTS - 1):
        with suppress(BlockingIOError):  # the verifier gives up if a signal is pending (commit c3494801cd17)
            return _Descriptor(load()[0])
    return _Descriptor(load()[0])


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


def tag(program: int) -> bytes:
    """The kernel's hash of the instructions as they were loaded. It is shown even where they are hidden."""
    record = _Attr()
    _bpf(BPF_OBJ_GET_INFO_BY_FD, _GET_INFO, program, _PROG_TAG.size, ctypes.addressof(record))
    return bytes(_PROG_TAG.unpack_from(record)[0])


def linked(cgroup: int, program: int) -> AbstractContextManager[int]:
    """Attaches the program beside any others, until the link's descriptor is closed."""
    return _Descriptor(_bpf(BPF_LINK_CREATE, _LINK_CREATE, program, cgroup, BPF_CGROUP_DEVICE)[0])


def new_map(kind: int, key: int, value: int, entries: int, flags: int = 0) -> AbstractContextManager[int]:
    """`key` and `value` are sizes in bytes."""
    return _Descriptor(_bpf(BPF_MAP_CREATE, _MAP_CREATE, kind, key, value, entries, flags)[0])


def lookup(table: int, key: bytes, size: int) -> bytes:
    return _element(BPF_MAP_LOOKUP_ELEM, table, key, bytes(size))


def update(table: int, key: bytes, value: bytes) -> None:
    _element(BPF_MAP_UPDATE_ELEM, table, key, value)


def delete(table: int, key: bytes) -> None:
    _element(BPF_MAP_DELETE_ELEM, table, key, b"")


def _element(command: int, table: int, key: bytes, value: bytes) -> bytes:
    buffers = array("B", key), array("B", value)
    _bpf(command, _ELEMENT, table, *(each.buffer_info()[0] for each in buffers))  # an empty one is at 0
    return buffers[1].tobytes()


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
