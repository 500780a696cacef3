"""The arm64 packages on Debian 11 with a real arm64 kernel: the .deb on cgroup v2, and the .rpm on v1.

The rigs have no systemd on v1, so this is also where the scripts meet that.
"""

import pytest

from tests.deploy.installer import Installer
from tests.deploy.support import CONFIG, HOME, UNIT
from tests.qemu.arm64_node import OWN, Container, booted

RUNNING = ("enabled", "active")
OBSERVE = "dry_run = true\n"


@pytest.fixture
def machine(cgroups, kind, tmp_path):
    with booted(cgroups, kind, tmp_path) as machine:
        yield machine
        print(machine.run(f"journalctl --quiet --lines=40 --unit={UNIT}"))


# Beside another guest on two CPUs, the package's scripts come close to their time limits.
@pytest.mark.alone
@pytest.mark.own_boot
@pytest.mark.parametrize(("cgroups", "kind"), [("v2", "deb"), ("v1", "rpm")])
def test_install_upgrade_and_removal_on_arm64(machine, cgroups, kind, record):
    assert machine.run("uname -m") == "aarch64"
    installer = Installer(machine.run, kind)
    installer.install_first_release()
    machine.write(CONFIG, OBSERVE)
    container, reloads = Container(machine), installer.reloads

    # Unlike a rig, the guest has the CPU controller, which the unit's CPUWeight= brings into play.
    with container.watching() as observed:
        assert "because dry_run is set" in installer.install()
        assert (installer.state, machine.run(f"cat {CONFIG}")) == (RUNNING, OBSERVE.strip())
        assert machine.attempt(f"test -e {HOME}/site").returncode == 1
        installer.remove()
    assert observed["denied"] == 0

    installer.add_trigger()
    machine.write(CONFIG, "")
    with container.watching() as protected:
        installer.install()
    assert installer.state == RUNNING
    # On v1, telling systemd of the devices makes it rewrite the list.
    assert protected["denied"] == 0 or cgroups == "v1"
    machine.run("reconciler selftest")

    with container.watching() as upgraded:
        installer.install()
        assert installer.state == RUNNING
        installer.remove()
    assert (upgraded["denied"], installer.reloads) == (0, reloads)

    with container.watching() as reloaded:
        installer.install_bystander()
    assert installer.reloads > reloads
    container.assert_has_only(OWN)
    assert (reloaded["denied"] > 0) == (cgroups == "v1")
    record(f"dry run {observed}, install {protected}, upgrade and removal {upgraded}, a reload {reloaded}")
