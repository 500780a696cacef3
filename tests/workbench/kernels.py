"""Patches that run in the product's process, to stand in for another kernel or for bad luck."""

WITHOUT_REPLACE = """
import errno
from reconciler.cgroup import bpf
real_attach = bpf.attach
def attach(cgroup, program, flags=bpf.BPF_F_ALLOW_MULTI, replace=0):
    if flags & bpf.BPF_F_REPLACE:
        raise OSError(errno.EINVAL, "Invalid argument")
    real_attach(cgroup, program, flags)
bpf.attach = attach
"""

# As under bpf_jit_harden=2: the dump succeeds, zeroes the pointer and fills in nothing.
HIDDEN_PROGRAMS = """
import ctypes
from reconciler.cgroup import bpf
real_bpf = bpf._bpf
def hiding(command, layout, *fields):
    if command == bpf.BPF_OBJ_GET_INFO_BY_FD:
        ctypes.memset(fields[2] + 32, 0, 8)
        return 0, None
    return real_bpf(command, layout, *fields)
bpf._bpf = hiding
"""

# As under SELinux.
REFUSED_PROGRAMS = """
from reconciler.cgroup import bpf
def refuse(program_id):
    raise PermissionError(13, "Permission denied")
bpf.opened = refuse
"""


def before_write(number, action):
    """Runs one line of Python just before the product's `number`th change to the kernel."""
    return f"""
import itertools, os, signal
from reconciler.cgroup import bpf
from reconciler.cgroup import directory
counter = itertools.count(1)
def counted(function):
    def call(*arguments):
        if next(counter) == {number}:
            {action}
        return function(*arguments)
    return call
bpf.loaded, bpf.attach, bpf.detach = map(counted, (bpf.loaded, bpf.attach, bpf.detach))
directory.Directory.write = counted(directory.Directory.write)
os.setxattr = counted(os.setxattr)
"""


def watches_limited(flag):
    """No inotify watch is granted while the file `flag` exists. The real limit is the whole host's."""
    return f"""
import errno, os, inotify_simple
real_add = inotify_simple.INotify.add_watch
def add_watch(self, path, mask):
    if os.path.exists({str(flag)!r}):
        raise OSError(errno.ENOSPC, "No space left on device")
    return real_add(self, path, mask)
inotify_simple.INotify.add_watch = add_watch
"""


# A repair of hundreds of devices takes seconds, nearly all of them between two writes.
SLOW_WRITES = """
import time
from reconciler.cgroup.directory import Directory
real_write = Directory.write
def write(*arguments):
    real_write(*arguments)
    time.sleep(0.005)
Directory.write = write
"""


# As under a security module that forbids it.
REFUSED_ATTRIBUTES = """
import os
def refuse(*arguments):
    raise PermissionError(13, "Permission denied")
os.setxattr = refuse
"""


def information_fails(address):
    """One GPU's file gives EIO."""
    return f"""
from reconciler.sources import driver
real_read = driver.read_text
def read_text(path, limit):
    if {address!r} in path:
        raise OSError(5, "Input/output error")
    return real_read(path, limit)
driver.read_text = read_text
"""


def descriptors_limited(limit):
    return f"import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, {limit}))"


# As before mid-2024, when an O_PATH descriptor of a directory raised the events that any other does.
EVENTS_FOR_O_PATH = """
import os
real_open = os.open
def open_(path, flags, *arguments, **keywords):
    is_cgroup = flags & os.O_DIRECTORY and flags & os.O_NOFOLLOW
    return real_open(path, flags & ~os.O_PATH if is_cgroup else flags, *arguments, **keywords)
os.open = open_
"""


def clock_set_by(seconds):
    """Only the product sees it, so the files that were written earlier keep their true times."""
    return f"import time\nreal_time = time.time\ntime.time = lambda: real_time() + {seconds}"
