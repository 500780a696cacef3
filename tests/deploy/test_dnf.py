"""The .rpm through real dnf, beside a GPU container, with file triggers that reload systemd as RHEL's do."""

import pytest

from tests.support import LONG, packages, size

from . import first_release, redhat, triggers, versions
from .installer import RUNNING, Installer, leftovers
from .support import CONFIG, NAME, long_only, unit_property
from .workload import OWN, gpu_container, is_recorded, undisturbed

pytestmark = pytest.mark.kernel

DNF = "dnf --assumeyes"


@pytest.fixture
def node(boot):
    rig = boot(product=False, share={first_release.folder("amd64"): "/first", triggers.folder(): "/triggers"})
    redhat.convert(rig)
    rig.copy_in(packages.artifact("rpm"), "/packages/new.rpm")
    installer = Installer(rig.sh, "rpm")
    installer.add_trigger()
    return rig, installer


@pytest.mark.parametrize("dry_run", size([True], [True, False]))
def test_no_open_fails_through_install_upgrade_reinstall_and_removal(node, dry_run):
    rig, installer = node
    config = f"dry_run = {str(dry_run).lower()}\n"
    rig.write(CONFIG, config)
    steps = ["install /packages/new.rpm"]
    if LONG:
        rig.copy_in(versions.earlier("rpm"), "/packages/old.rpm")
        steps = ["install /packages/old.rpm", "upgrade /packages/new.rpm", "reinstall /packages/new.rpm"]
    container, pids = gpu_container(rig), set()
    with undisturbed(container):
        for step in steps:
            installer.run(f"{DNF} {step}")
            assert (installer.state, rig.read(CONFIG)) == (RUNNING, config)
            pids.add(unit_property(rig, "MainPID"))
        assert (len(pids), is_recorded(container)) == (len(steps), True)
        assert container.unit_devices() & OWN == (set() if dry_run else OWN)
        installer.run(f"{DNF} remove {NAME}")
    assert (installer.state[-1], installer.reloads) == ("inactive", 0)
    assert sorted(leftovers(rig)) == [f"/etc/{NAME}", f"{CONFIG}.rpmnew", f"{CONFIG}.rpmsave"]

    installer.run(f"{DNF} install /triggers/bystander.rpm")
    assert installer.reloads > 0, "dnf runs the triggers"
    assert container.allowed() == (set() if dry_run else OWN)


@long_only
def test_an_upgrade_from_the_first_release_keeps_the_gpus(node):
    rig, installer = node
    installer.install_first_release()
    container = gpu_container(rig)
    with undisturbed(container):
        installer.run(f"{DNF} upgrade /packages/new.rpm")
    assert installer.state == RUNNING
    rig.run("reconciler", "status")
