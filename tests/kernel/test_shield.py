"""The child cgroup that keeps systemd from denying every device while it applies our change on v1."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.waiting import wait_until
from tests.workbench.files import with_companions

pytestmark = pytest.mark.kernel


@pytest.fixture
def shielded(v1):
    container = v1.healthy(0)
    command = [sys.executable, Path(__file__).with_name("shield_holder.py"), container.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"up\n"
        janitor = int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text())
        yield container, holder, janitor


def can_deny_all(container):
    try:
        container.write("devices.deny", "a")
    except OSError:
        return False
    return True


def test_it_holds_while_its_process_lives(v1, shielded):
    container, holder, _ = shielded
    assert (v1.once().state(container), can_deny_all(container)) == ("ok", False)
    assert container.allowed() == with_companions(0)
    holder.communicate()
    wait_until(lambda: can_deny_all(container), "the shield to go")


def test_it_goes_when_its_process_is_killed(shielded):
    container, holder, janitor = shielded
    os.kill(janitor, signal.SIGTERM)  # as systemd does to what is left of a service
    holder.kill()
    wait_until(lambda: can_deny_all(container), "the shield to go")


def test_the_next_pass_removes_it_if_the_janitor_is_killed_too(v1, shielded):
    container, holder, janitor = shielded
    os.kill(janitor, signal.SIGKILL)
    holder.kill()
    holder.wait()
    v1.once(dry_run=True)
    assert not can_deny_all(container)
    v1.once()
    wait_until(lambda: can_deny_all(container), "the shield to go")
