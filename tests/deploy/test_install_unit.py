"""`reconciler install-unit --enable`, under real systemd."""

import pytest

from .installer import RUNNING, Installer
from .support import UNIT, unit_property

pytestmark = pytest.mark.kernel

OWN_UNIT = f"/etc/systemd/system/{UNIT}"
LINK = f"/etc/systemd/system/multi-user.target.wants/{UNIT}"


@pytest.fixture
def counter(rig):
    rig.run("rm", "-f", OWN_UNIT)
    return Installer(rig.sh, None)


def refusal(rig, *options):
    done = rig.reconciler("install-unit", *options)
    assert (done.returncode, "hint: " in done.stderr) == (2, True), done
    return done.stderr


def test_the_advice_starts_the_service_and_nothing_reloads(rig, counter):
    # As a removed .deb leaves it.
    rig.sh(f'mkdir -p "$(dirname {LINK})"; ln -s /usr/lib/systemd/system/{UNIT} {LINK}')
    for verb in ("start", "restart"):
        said, *commands = rig.sh("reconciler install-unit --enable").splitlines()
        assert commands == [f"  systemctl {verb} {UNIT}"]
        rig.sh(commands[0])
        assert counter.state == RUNNING
    assert "is up to date" in said
    assert rig.sh(f"readlink {LINK}") == OWN_UNIT
    assert (counter.reloads, unit_property(rig, "NeedDaemonReload")) == (0, "no")


def test_what_cannot_be_enabled_is_refused_before_anything_is_written(rig, counter):
    for directory in ("/srv/units", "/run/systemd/system"):
        assert "would not find it at boot" in refusal(rig, "--enable", f"--directory={directory}")
        assert not rig.path(f"{directory}/{UNIT}").exists()

    for scope, options in (([], []), (["--runtime"], ["--enable"])):
        rig.systemctl("mask", "--no-reload", *scope, UNIT)
        said = refusal(rig, *options)
        assert "the service is masked" in said
        rig.sh(said.split("`")[1])
        assert not rig.path(OWN_UNIT).exists()

    vendor = ("--enable", "--directory=/usr/lib/systemd/system")
    rig.write(OWN_UNIT, "[Service]\n")
    assert f"systemd would load {OWN_UNIT}" in refusal(rig, *vendor)
    rig.run("rm", OWN_UNIT)
    rig.run("reconciler", "install-unit", *vendor)
    assert (counter.state, counter.reloads) == (("enabled", "inactive"), 0)


def test_it_needs_systemctl_but_no_running_systemd(rig, counter):
    said = rig.sh(
        'program=$(command -v reconciler); PATH=/none "$program" install-unit --enable 2>&1 || true'
    )
    assert "is written but not enabled, because systemctl did not run" in said

    rig.write("/etc/systemd/system/multi-user.target.wants", "not a directory")
    assert "is written but not enabled. systemctl said: " in refusal(rig, "--enable")
    rig.run("rm", "/etc/systemd/system/multi-user.target.wants")

    said = rig.sh("unshare --mount sh -c 'mount -t tmpfs none /run && reconciler install-unit --enable'")
    assert "starts at the next boot" in said
    assert (counter.state, counter.reloads) == (("enabled", "inactive"), 0)
