"""Installing, upgrading and removing the packages under real systemd, beside a GPU container.

The nodes have no network. A prober in the container tries its devices in a tight loop.
"""

import pytest

import reconciler
from builder.bundle import SITE_PACKAGES
from tests import released
from tests.rig import wait_until
from tests.support import packages, size
from tests.support.crashes import assert_no_crash

from . import first_release, triggers
from .installer import RUNNING, Installer, leftovers
from .support import CONFIG, HISTORY, HOME, NAME, UNIT, long_only, run, service_can_write, unit_property
from .workload import OWN, gpu_container, is_recorded, undisturbed

pytestmark = pytest.mark.kernel

EDITED = "sweep_interval = 7\n"
DROP_IN = f"/etc/systemd/system/{UNIT}.d/site.conf"


@pytest.fixture
def node(boot):
    """node(debian, kind) returns a rig with no reconciler, and its installer."""

    def node(debian, kind="deb", **options):
        share = {first_release.folder("amd64"): "/first", triggers.folder(): "/triggers"}
        rig = boot(debian=debian, product=False, share=share, **options)
        rig.copy_in(packages.artifact(kind), f"/packages/new.{kind}")
        return rig, Installer(rig.sh, kind)

    return node


def follow_advice(rig, said):
    """Runs the commands that the script left to the operator."""
    commands = [line.strip() for line in said.partition("To finish")[2].splitlines() if line.startswith("  ")]
    assert commands, said
    rig.sh("\n".join(commands))


@pytest.mark.parametrize("kind", size(["deb"], ["deb", "rpm"]))
def test_on_debian_11_no_open_fails_through_install_upgrade_and_removal(node, kind):
    rig, installer = node(11, kind)
    installer.add_trigger()
    container = gpu_container(rig)
    with undisturbed(container):
        installer.install()
        assert installer.state == RUNNING
        assert container.unit_devices() >= OWN
        assert service_can_write(rig, HISTORY)
        rig.run("reconciler", "selftest")
        assert reconciler.__version__ in rig.sh("setpriv --reuid=nobody reconciler --version")
        rig.systemctl("reload", UNIT)

        rig.write(CONFIG, EDITED)
        old_pid = unit_property(rig, "MainPID")
        installer.install()
        assert (installer.state, rig.read(CONFIG)) == (RUNNING, EDITED)
        assert unit_property(rig, "MainPID") not in (old_pid, "0")

        installer.remove()
        assert (installer.state[-1], installer.reloads) == ("inactive", 0)
        installer.install_bystander()
        assert installer.reloads > 0
    assert rig.path(HISTORY).exists()
    if kind == "deb":
        assert rig.read(CONFIG) == EDITED
        rig.run("dpkg", "--purge", NAME)
        assert (leftovers(rig), rig.path(HISTORY).exists()) == ([], False)
    else:
        assert (leftovers(rig), rig.read(f"{CONFIG}.rpmsave")) == (
            [f"/etc/{NAME}", f"{CONFIG}.rpmsave"],
            EDITED,
        )


@pytest.mark.parametrize("kind", size(["deb"], ["deb", "rpm"]))
def test_under_dry_run_nothing_reloads_and_the_prober_would_have_seen_it(node, kind):
    rig, installer = node(11, kind)
    installer.add_trigger()
    rig.write(CONFIG, "dry_run = true\n")
    assert "not protected, because dry_run is set" in installer.install()
    installer.age_unit()
    container = gpu_container(rig)
    with undisturbed(container):
        said = installer.install()
        assert "It was not reloaded, because dry_run is set" in said
        assert "Warning" not in said, "systemctl advises a bare reload"
        assert (installer.state, unit_property(rig, "Description")) == (RUNNING, "Older")
        assert "daemon-reload" not in installer.remove()
        rig.write(CONFIG, "dry_run = true\n")  # rpm has renamed it
        installer.install()
        assert installer.state == RUNNING
    assert (installer.reloads, is_recorded(container), container.unit_devices() & OWN) == (0, True, set())

    with container.watching(OWN) as tally:
        installer.install_bystander()
    assert tally.denied > 0
    assert container.allowed() == set()
    follow_advice(rig, said)
    assert container.allowed() == OWN


@pytest.mark.parametrize(
    ("debian", "kind"), [(12, "rpm"), *size([], [(11, "deb"), (11, "rpm"), (12, "deb")])]
)
def test_an_upgrade_from_the_first_release_keeps_the_config_and_the_gpus(node, debian, kind):
    rig, installer = node(debian, kind)
    installer.install_first_release()
    assert (installer.state == RUNNING) == (debian == 12), "only Debian 12 has its Python"
    rig.write(CONFIG, EDITED)
    # The container then owes its protection to the script alone.
    rig.systemctl("stop" if debian == 11 else "kill", "--signal=STOP", UNIT)
    installer.add_trigger()
    container = gpu_container(rig)
    with undisturbed(container):
        said = installer.install()
    assert (installer.state, rig.read(CONFIG)) == (RUNNING, EDITED)
    assert installer.reloads > 0
    assert "To finish" not in said
    assert service_can_write(rig, HISTORY)
    assert unit_property(rig, "FragmentPath").endswith(f"/lib/systemd/system/{UNIT}")
    assert not {"site", "pyvenv.cfg"} & {path.name for path in rig.path(HOME).iterdir()}
    rig.run("reconciler", "status")

    installer.remove()
    assert [path for path in leftovers(rig) if not path.startswith("/etc/")] == []


@long_only
def test_under_dry_run_the_first_releases_rpm_goes_without_a_reload_if_triggers_are_off(node):
    rig, installer = node(12, "rpm")
    rig.write(CONFIG, "dry_run = true\n")
    installer.install_first_release()
    installer.add_trigger()
    container, reloads = gpu_container(rig), installer.reloads
    with undisturbed(container):
        said = installer.install("--notriggers")
        assert (installer.state, installer.reloads) == (RUNNING, reloads)
        follow_advice(rig, said)
    assert service_can_write(rig, HISTORY)


def test_an_upgrade_with_a_typo_leaves_the_last_releases_daemon_repairing(node, tmp_path):
    """That release has the same layout and scripts, so only its modules are put in place."""
    rig, installer = node(12)
    rig.write(CONFIG, "prevent = false\n")
    installer.install()
    released.unpack(tmp_path, commit=released.LATEST)
    run("tar", "-C", tmp_path, "-cf", tmp_path / "old.tar", "reconciler")
    rig.copy_in(tmp_path / "old.tar", "/old.tar")
    site = f"{HOME}/python/{SITE_PACKAGES}"
    rig.sh(f"rm -r {site}/reconciler; tar -C {site} -xf /old.tar; systemctl restart {UNIT}")
    old_pid = unit_property(rig, "MainPID")

    rig.write(CONFIG, "prevnt = false\n")
    rig.run("rm", "-r", f"{site}/reconciler")
    said = installer.install()
    assert "did you mean prevent?" in said
    assert "because the new version refuses the config" in said
    assert installer.reloads == 0

    # The old daemon meets Docker, and is asked for its status, only after its modules have gone.
    container = gpu_container(rig)
    status = rig.run("reconciler", "status", "--config=/dev/null", check=False)
    assert_no_crash(status.stderr)
    rig.systemctl("daemon-reload")
    wait_until(lambda: container.allowed() == OWN, "a repair by the old daemon")
    assert (unit_property(rig, "MainPID"), unit_property(rig, "NRestarts")) == (old_pid, "0")

    rig.write(CONFIG, "prevent = false\n")
    with undisturbed(container):
        configure_again(rig)
    assert unit_property(rig, "MainPID") not in (old_pid, "0")
    rig.run("reconciler", "status")


@long_only
def test_an_upgrade_from_the_first_release_with_a_typo_takes_no_gpu(node):
    rig, installer = node(12)
    rig.write(CONFIG, "prevent = false\n")
    installer.install_first_release()
    container, reloads = gpu_container(rig), installer.reloads
    rig.write(CONFIG, "prevnt = false\n")
    with undisturbed(container):
        said = installer.install()
    assert "because the new version refuses the config" in said
    assert installer.reloads == reloads

    rig.write(CONFIG, "prevent = false\n")
    follow_advice(rig, said)
    assert (installer.state, container.allowed()) == (RUNNING, OWN)
    assert service_can_write(rig, HISTORY)


def configure_again(rig):
    """The script of an upgrade, without the unpacking."""
    said = rig.sh(f"/var/lib/dpkg/info/{NAME}.postinst configure 0 2>&1")
    assert_no_crash(said)
    rig.settle()
    return said


@pytest.mark.parametrize(
    ("signal", "cause"), [("TERM", "timed out"), ("KILL", "did not finish (status 137)")]
)
def test_a_check_that_is_cut_short_is_not_blamed_on_the_config(node, signal, cause):
    rig, installer = node(12)
    installer.install()
    old_pid = unit_property(rig, "MainPID")
    impatient = f'#!/bin/sh\nshift 2\nexec /usr/bin/timeout --signal={signal} 0.01 "$@"\n'
    rig.write("/usr/local/bin/timeout", impatient, 0o755)
    said = configure_again(rig)
    assert f"was not restarted, because the check of the config {cause}" in said
    assert "Check the config with `reconciler check-config`, then run" in said
    assert unit_property(rig, "MainPID") == old_pid


@pytest.mark.parametrize("setting", ["prevent = false", *size([], ['exclude = ["*"]'])])
def test_a_reload_that_would_take_a_gpu_is_left_to_the_operator(node, setting):
    rig, installer = node(12)
    rig.write(CONFIG, f"{setting}\n")
    installer.install()
    installer.age_unit()
    container = gpu_container(rig)
    with undisturbed(container):
        assert "because a container is not protected from a reload" in configure_again(rig)
    assert (installer.state, installer.reloads) == (RUNNING, 0)

    container.remove()
    assert configure_again(rig) == ""
    assert (installer.reloads, unit_property(rig, "NeedDaemonReload")) == (1, "no")


def test_a_reload_that_would_take_another_containers_device_is_left_to_the_operator(node):
    rig, installer = node(12, peripherals=True)
    installer.install()
    installer.age_unit()
    rig.docker.run()
    gpu_container(rig)
    # With no link in /dev/char, this runc does not tell systemd of the device.
    bystander = rig.docker.run("--device=/dev/infiniband/uverbs0", name="rdma")
    assert "because a container may lose another device" in configure_again(rig)
    assert (installer.state, installer.reloads) == (RUNNING, 0)
    assert "does not restore: rdma (c 231:192 rw)" in " ".join(rig.sh("reconciler doctor").split())

    bystander.remove()
    assert (configure_again(rig), installer.reloads) == ("", 1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ('--config "/etc/my config.toml"', "dry_run is set"),
        ("--dry-run", "dry_run is set"),
        ("$OPTIONS", "the service's options are not known"),
    ],
)
def test_the_script_goes_by_the_options_in_a_drop_in(node, options, reason):
    rig, installer = node(12)
    rig.write("/etc/my config.toml", "dry_run = true\n")
    start = f"ExecStart=\nExecStart=/usr/bin/reconciler run {options}"
    rig.write(DROP_IN, f"[Service]\nEnvironment=OPTIONS=--dry-run\n{start}\n")
    container = gpu_container(rig)
    assert f"not protected, because {reason}" in installer.install()
    assert (installer.state, installer.reloads) == (RUNNING, 0)
    assert (is_recorded(container), container.unit_devices() & OWN) == (True, set())


def test_the_script_goes_by_the_unit_that_the_operator_wrote(node):
    rig, installer = node(12)
    config, own_unit = "/etc/my config.toml", f"/etc/systemd/system/{UNIT}"
    start = f'ExecStart=/usr/bin/reconciler run --config "{config}" --dry-run'
    rig.write(own_unit, f"[Service]\nType=notify\n{start}\n[Install]\nWantedBy=multi-user.target\n")
    rig.write(config, "prevnt = false\n")
    said = installer.install()
    assert f"{config}, line 1" in said
    assert f"then run: systemctl restart {UNIT}" in said
    assert installer.state == ("enabled", "inactive")

    rig.write(config, "prevent = false\n")
    rig.write(CONFIG, "not_the_services_config = true\n")
    assert f"runs from {own_unit} without ReadWritePaths=" in configure_again(rig)
    assert (installer.state, installer.reloads) == (RUNNING, 0)


def test_a_service_that_may_not_run_is_not_started_and_nothing_is_repaired_for_it(node):
    rig, installer = node(11)
    container = gpu_container(rig)
    rig.write("/usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n", 0o755)
    assert "policy-rc.d forbids" in installer.install()
    assert (installer.state, is_recorded(container)) == (("enabled", "inactive"), True)

    rig.run("rm", "/usr/sbin/policy-rc.d")
    rig.systemctl("disable", "--no-reload", UNIT)
    assert "the service is disabled" in configure_again(rig)
    assert installer.state == ("disabled", "inactive")
    rig.systemctl("mask", "--no-reload", UNIT)
    assert "the service is masked" in configure_again(rig)
    assert (installer.reloads, container.unit_devices() & OWN) == (0, set())


def test_without_a_running_systemd_the_unit_is_only_enabled(node):
    rig, installer = node(11)
    said = rig.sh("unshare --mount sh -c 'mount -t tmpfs none /run && dpkg --install /packages/new.deb' 2>&1")
    assert said.splitlines()[-1].startswith("Setting up")
    assert (installer.state, installer.reloads) == (("enabled", "inactive"), 0)


def test_both_installers_leave_the_system_call_filter_out_before_systemd_239(node):
    """No systemd that old can be had, so this checks only the text that is written for its version."""
    rig, installer = node(11)
    installer.install()
    for version, has_filter in {219: False, 238: False, 239: True}.items():
        rig.write("/opt/old/systemctl", f"#!/bin/sh\necho 'systemd {version}'\n", 0o755)
        for command in (
            f"{HOME}/service unit /run/written",
            "reconciler install-unit --directory=/run/written",
        ):
            rig.sh(f"rm -rf /run/written; PATH=/opt/old:$PATH {command}")
            text = rig.read(f"/run/written/{UNIT}")
            assert ("\nSystemCall" in text, "\nExecStart=" in text) == (has_filter, True), (version, command)


def test_the_tarball_becomes_a_service_in_an_odd_path_with_no_reload(boot):
    rig = boot(debian=11, product=False)
    counter, container = Installer(rig.sh, None), gpu_container(rig)
    folder = "/srv/100%n ${HOME} für gpus"
    rig.copy_in(packages.artifact("tar"), "/bundle.tar.gz")
    rig.sh('mkdir -p "$1"; tar -xf /bundle.tar.gz -C "$1" --strip-components=1', folder)
    install_unit = (f"{folder}/bin/reconciler", "install-unit")

    rig.run("chown", "nobody", "/srv")
    refused = rig.run(*install_unit, check=False)
    assert (refused.returncode, "other than root can change /srv\n" in refused.stderr) == (2, True)
    rig.run("chown", "root", "/srv")

    rig.write("/opt/trap/reconciler/__init__.py", "raise SystemExit('the service read PYTHONPATH')\n")
    rig.systemctl("set-environment", "PYTHONPATH=/opt/trap")
    with undisturbed(container):
        rig.sh(rig.run(*install_unit).stdout.splitlines()[1])
        assert counter.state == RUNNING
        container.wait_for_prevention(OWN)
        rig.systemctl("reload", UNIT)
        rig.run(*install_unit)
    assert (counter.reloads, unit_property(rig, "NeedDaemonReload")) == (0, "no")

    # A changed unit needs a reload, which takes the GPUs of a container that nothing protects.
    rig.write(CONFIG, 'dry_run = true\nprevent = false\n[paths]\nhistory = "/srv/history"\n')
    rig.systemctl("reload", UNIT)
    unprotected = gpu_container(rig)
    _, *commands = rig.run(*install_unit).stdout.splitlines()
    rig.sh("\n".join(commands))
    assert (counter.reloads, unprotected.allowed(), service_can_write(rig, "/srv/history")) == (1, OWN, True)


@pytest.mark.parametrize("kind", size(["rpm"], ["deb", "rpm"]))
def test_the_package_leaves_a_tarballs_service_alone_and_says_how_to_change_over(node, kind):
    rig, installer = node(12, kind)
    rig.copy_in(packages.artifact("tar"), "/bundle.tar.gz")
    rig.sh("mkdir /opt/bundle; tar -xf /bundle.tar.gz -C /opt/bundle --strip-components=1")
    rig.sh(rig.sh("/opt/bundle/bin/reconciler install-unit").splitlines()[1])
    pid = unit_property(rig, "MainPID")
    assert "runs /opt/bundle/bin/reconciler, not this package" in installer.install()
    installer.remove()
    if kind == "deb":
        rig.run("dpkg", "--purge", NAME)
    assert (installer.state, unit_property(rig, "MainPID"), rig.path(HISTORY).exists()) == (
        RUNNING,
        pid,
        True,
    )

    said = installer.install()
    rig.sh("\n".join(line for line in said.splitlines() if line.startswith("  ")))
    assert installer.state == RUNNING
    assert rig.sh(f"readlink /proc/{unit_property(rig, 'MainPID')}/exe").startswith(HOME)


def test_a_purge_keeps_the_history_that_a_pod_has_mounted(node):
    rig, installer = node(12)
    installer.install()
    pod = rig.docker.run(f"--volume={HISTORY}:/host{HISTORY}")
    assert "was kept" in rig.sh(f"dpkg --purge {NAME} 2>&1")
    assert (rig.path(HISTORY).exists(), leftovers(rig)) == (True, [])
    pod.remove()
