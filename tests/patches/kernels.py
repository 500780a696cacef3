"""Another kernel, other limits or fewer privileges."""

import ctypes
import errno
import os
import resource
import struct
import time

from . import around, patch, replace
from .faults import failing

CAPABILITY_VERSION, CAP_KILL, CAP_SYS_ADMIN = 0x20080522, 5, 21


@patch
def without_replace():
    from reconciler.cgroup import bpf

    @around(bpf, "attach")
    def attach(real, cgroup, program, flags=bpf.BPF_F_ALLOW_MULTI, replace=0):
        if flags & bpf.BPF_F_REPLACE:
            raise OSError(errno.EINVAL, "Invalid argument")
        real(cgroup, program, flags)


@patch
def hidden_programs():
    """As under bpf_jit_harden=2: the dump succeeds, zeroes the pointer and fills in nothing."""
    from reconciler.cgroup import bpf

    @around(bpf, "_bpf")
    def hide(real, command, layout, *fields):
        if command == bpf.BPF_OBJ_GET_INFO_BY_FD:
            ctypes.memset(fields[2] + 32, 0, 8)
            return 0, None
        return real(command, layout, *fields)


@patch
def refused_programs():
    """As under SELinux."""
    from reconciler.cgroup import bpf

    replace(bpf, opened=failing(errno.EACCES))


@patch
def refused_attributes():
    """As under a security module that forbids them."""
    replace(os, setxattr=failing(errno.EACCES))


@patch
def memlock_used_up(release):
    """As Linux 5.10 does once root's programs have used up a limit that we cannot raise."""
    from reconciler.cgroup import bpf

    @around(bpf, "_syscall")
    def syscall(real, number, command, *rest):
        if command != bpf.BPF_PROG_LOAD:
            return real(number, command, *rest)
        ctypes.set_errno(errno.EPERM)
        return -1

    @around(resource, "getrlimit")
    def getrlimit(real, kind):
        return (65536, 65536) if kind == resource.RLIMIT_MEMLOCK else real(kind)

    uname = os.uname()
    replace(os, uname=lambda: os.uname_result((*uname[:2], release, *uname[3:])))


@patch
def without_fanotify():
    from reconciler.reconcile import updates

    replace(updates, FAN_CLASS_CONTENT=0xC)  # an invalid class


@patch
def events_for_o_path():
    """As before mid-2024, when an O_PATH descriptor of a directory raised the events that any other does."""

    @around(os, "open")
    def open_(real, path, flags, *arguments, **options):
        is_cgroup = flags & os.O_DIRECTORY and flags & os.O_NOFOLLOW
        return real(path, flags & ~os.O_PATH if is_cgroup else flags, *arguments, **options)


@patch
def descriptors_limited(limit):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


@patch
def clock_set_by(seconds):
    """Only the product sees it, so the files that were written earlier keep their true times."""
    around(time, "time")(lambda real: real() + seconds)


@patch
def not_root():
    replace(os, geteuid=lambda: 1000)


@patch
def without_mknod():
    replace(os, mknod=failing(errno.EPERM))


@patch
def without_sys_admin():
    _drop(CAP_SYS_ADMIN)


@patch
def without_kill():
    _drop(CAP_KILL)


@patch
def without_helpers(*numbers):
    """As a kernel that does not offer these BPF helpers to device programs."""
    from reconciler.cgroup import bpf

    @around(bpf, "loaded")
    def loaded(real, code, *arguments, **options):
        calls = {immediate for opcode, immediate in struct.iter_unpack("<B3xi", code) if opcode == 0x85}
        if calls.intersection(numbers):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(code, *arguments, **options)


def _drop(capability):
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    sets[0] &= ~(1 << capability)
    assert libc.capset(header, sets) == 0


@patch
def observer_remembering(verdicts):
    from reconciler.cgroup import observer

    replace(observer, MAX_VERDICTS=verdicts)
