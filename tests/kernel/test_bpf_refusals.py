"""bpf(2) answers EPERM for several causes. The report says which one it was."""

import subprocess

import pytest

from tests.patches import kernels
from tests.support.report import Report

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize(("release", "is_named"), [("5.10.0-32-arm64", True), ("5.11.0", False)])
def test_the_locked_memory_limit_is_named_on_kernels_that_have_it(v2, release, is_named):
    container = v2.gpu_container(0)
    before = container.programs()
    report = Report.printed_by(v2.cli("once", "-o", "json", patch=kernels.memlock_used_up(release)))
    assert (report.status, report.state(container), container.programs()) == (1, "failed", before)
    assert ("locked-memory limit of 64 KiB" in report.messages(container)["repair-failed"]) == is_named


def test_missing_capabilities_are_named(v2):
    container = v2.gpu_container(0)
    command = ["setpriv", "--bounding-set=-sys_admin,-net_admin", *v2.command("once", "-o", "json")]
    report = Report.printed_by(subprocess.run(command, capture_output=True, text=True))
    assert (report.status, report.state(container)) == (2, "unknown")
    assert "without CAP_SYS_ADMIN and CAP_NET_ADMIN" in report.messages(container)["unreadable-filter"]
