"""pytest fixtures. In a conftest.py: `from tests.rig.fixtures import *  # noqa: F403`.

Every test gets rigs of its own, to break as it likes.
"""

import contextlib

import pytest

from tests.support.crashes import assert_no_crash

from .node import Rig
from .sandbox import Unsupported

__all__ = ["boot", "rig", "rig_rc93", "rig_v1"]


def _check_logs(rig):
    logs = {process: process.log for process in rig.processes if "reconciler" in process.name}
    for process, log in logs.items():
        # pytest shows this only for a test that failed.
        print(f"--- {process.name}\n{log[-8000:]}")
    assert_no_crash(*logs.values(), expected=rig.reconciler.expected_crash)


@pytest.fixture
def boot():
    """boot(...) takes Rig's arguments and returns a rig that ends with the test.

    A test that boots v1 says so with a `version` parameter or the mark cgroup_v1.
    """
    with contextlib.ExitStack() as stack:

        def boot(*arguments, **options):
            try:
                rig = stack.enter_context(Rig(*arguments, **options))
            except Unsupported as reason:
                pytest.skip(str(reason))
            stack.callback(_check_logs, rig)
            return rig

        yield boot


@pytest.fixture
def rig(boot):
    """cgroup v2, systemd and runc 1.1.5."""
    return boot(2)


@pytest.fixture
def rig_v1(boot):
    """cgroup v1, no systemd, and runc 1.1.5."""
    return boot(1)


@pytest.fixture
def rig_rc93(boot):
    """cgroup v1, no systemd, and runc 1.0.0-rc93."""
    return boot(1, runc="rc93")
