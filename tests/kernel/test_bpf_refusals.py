"""bpf(2) answers EPERM for several causes. The report says which one it was."""

import subprocess

import pytest

from tests.support.report import Report

pytestmark = pytest.mark.kernel

# As Linux 5.10 does once root's programs have used up a limit that we cannot raise.
MEMLOCK_USED_UP = """
import ctypes, errno, os, resource
from reconciler.cgroup import bpf
real_syscall, real_uname, real_limit = bpf._syscall, os.uname(), resource.getrlimit
def syscall(number, command, *rest):
    if command != bpf.BPF_PROG_LOAD:
        return real_syscall(number, command, *rest)
    ctypes.set_errno(errno.EPERM)
    return -1
bpf._syscall = syscall
os.uname = lambda: os.uname_result((*real_uname[:2], "RELEASE", *real_uname[3:]))
resource.getrlimit = lambda kind: (65536, 65536) if kind == resource.RLIMIT_MEMLOCK else real_limit(kind)
"""


@pytest.mark.parametrize(("release", "is_named"), [("5.10.0-32-arm64", True), ("5.11.0", False)])
def test_the_locked_memory_limit_is_named_on_kernels_that_have_it(v2, release, is_named):
    container = v2.gpu_container(0)
    before = container.programs()
    report = Report.printed_by(
        v2.cli("once", "-o", "json", patch=MEMLOCK_USED_UP.replace("RELEASE", release))
    )
    assert (report.status, report.state(container), container.programs()) == (1, "failed", before)
    assert ("locked-memory limit of 64 KiB" in report.messages(container)["repair-failed"]) == is_named


def test_missing_capabilities_are_named(v2):
    container = v2.gpu_container(0)
    command = ["setpriv", "--bounding-set=-sys_admin,-net_admin", *v2.command("once", "-o", "json")]
    report = Report.printed_by(subprocess.run(command, capture_output=True, text=True))
    assert (report.status, report.state(container)) == (2, "unknown")
    assert "without CAP_SYS_ADMIN and CAP_NET_ADMIN" in report.messages(container)["unreadable-filter"]
