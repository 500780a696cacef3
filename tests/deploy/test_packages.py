"""The .deb under real systemd, beside a GPU container, and the contents of the .rpm."""

import re

import pytest

import reconciler
from tests import released
from tests.rig import GPUS, devices_of, wait_until

from .support import CHECKOUT, HISTORY, UNIT, need, run, service_can_write, unit_property

NAME = "gpu-cgroup-reconciler"
HOME = f"/usr/lib/{NAME}"
CONFIG = f"/etc/{NAME}/reconciler.toml"
OWN = devices_of(GPUS[0])
# What systemd's own package triggers do after any unit is added or removed, on newer distributions.
TRIGGER = "--post-invoke=systemctl daemon-reload"


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    run(CHECKOUT / "packaging/build", "--output", folder, umask=0o077)
    return folder


@pytest.fixture
def node(boot, packages):
    """A rig with no network and no reconciler, and the .deb at /packages."""
    return boot(product=False, share={packages: "/packages"})


def install(rig, *options, package="/packages/*.deb"):
    """Returns what the operator sees."""
    output = rig.sh(f'dpkg "$@" --install {package} 2>&1', *options)
    rig.settle()
    return output


def first_release(rig):
    """The package with the first release's code, unit and scripts. Its unit is the newer file of the two."""
    rig.sh("dpkg-deb --raw-extract /packages/*.deb /tmp/first; rm -r /tmp/first$1/site/reconciler", HOME)
    released.unpack(rig.path(f"/tmp/first{HOME}/site"))

    def text(path):
        return run(
            "git", "-c", f"safe.directory={CHECKOUT}", "show", f"{released.COMMIT}:{path}", cwd=CHECKOUT
        )

    unit = text(f"systemd/{UNIT}").replace("=reconciler ", "=/usr/bin/reconciler ")
    rig.write(f"/tmp/first/usr/lib/systemd/system/{UNIT}", unit)
    for name, script in {"postinst": "postinstall", "prerm": "preremove", "postrm": "postremove"}.items():
        rig.write(f"/tmp/first/DEBIAN/{name}", text(f"packaging/scripts/{script}"), 0o755)
    rig.sh("cd /tmp/first; sed -i '/^Version:/s/-1$/-0/' DEBIAN/control; dpkg-deb -Znone -b . /tmp/first.deb")
    return "/tmp/first.deb"


def next_release(rig):
    """The same package with a higher revision, a changed unit and a changed default config."""
    rig.sh(
        "dpkg-deb --raw-extract /packages/*.deb /tmp/next; cd /tmp/next\n"
        "sed -i '/^Version:/s/-1$/-2/' DEBIAN/control\n"
        f"sed -i 's/^Description=.*/Description=Next/' usr/lib/systemd/system/{UNIT}\n"
        f"echo '# Next' >>.{CONFIG}\n"
        "dpkg-deb -Znone --build . /tmp/next.deb"
    )
    return "/tmp/next.deb"


def state(rig):
    return unit_property(rig, "UnitFileState"), unit_property(rig, "ActiveState")


@pytest.mark.kernel
def test_a_container_keeps_its_gpu_through_install_upgrade_and_removal(node):
    container = node.docker.run("--gpus", f"device={GPUS[0].uuid}")
    node.systemctl("daemon-reload")
    assert container.allowed() == set()

    install(node, TRIGGER)
    assert state(node) == ("enabled", "active")
    wait_until(lambda: container.allowed() == OWN, "the repair after the installation")
    wait_until(lambda: node.reconciler.metric("containers_at_risk") == 0, "prevention")
    assert reconciler.__version__ in node.sh("setpriv --reuid=nobody /usr/bin/reconciler --version")
    assert list(node.path(f"{HOME}/site/reconciler/__pycache__").glob("cli.*.pyc"))
    node.systemctl("reload", UNIT)
    wait_until(lambda: node.reconciler.metric("config_reloads_total", result="applied"), "the reload")

    # With prevention off, a container made now has nothing but the daemon between it and the upgrade.
    node.write(CONFIG, "prevent = false\n")
    node.systemctl("restart", UNIT)
    exposed = node.docker.run("--gpus", f"device={GPUS[1].uuid}")
    old_pid = unit_property(node, "MainPID")
    install(node, "--force-confold", package=next_release(node))
    assert node.sh(f"dpkg-query --show {NAME}").endswith(f"{reconciler.__version__}-2")
    assert state(node) == ("enabled", "active")
    assert unit_property(node, "MainPID") != old_pid
    assert unit_property(node, "Description") == "Next"
    assert node.read(CONFIG) == "prevent = false\n"
    wait_until(lambda: exposed.allowed() == devices_of(GPUS[1]), "the repair after the upgrade")
    assert container.allowed() == OWN

    node.write(f"{HISTORY}/kept", "")
    node.run("dpkg", "--remove", NAME)
    assert unit_property(node, "ActiveState") == "inactive"
    assert node.path(f"{HISTORY}/kept").exists()
    assert (container.allowed(), exposed.allowed()) == (OWN, devices_of(GPUS[1]))
    assert [node.path(p).exists() for p in (HOME, "/usr/bin/reconciler", CONFIG)] == [False, False, True]

    node.run("dpkg", TRIGGER, "--purge", NAME)
    node.settle()
    assert node.sh(f"find /etc /usr/lib/systemd /usr/share/doc -name '{NAME}*'") == ""
    assert not node.path(HISTORY).exists()
    assert container.allowed() == OWN
    assert exposed.allowed() == set(), "the reload was no real trigger, so the line above proves nothing"


@pytest.mark.kernel
def test_an_upgrade_with_a_typo_keeps_the_first_releases_daemon_until_the_config_is_right(node):
    node.write(CONFIG, "prevent = false\n")
    install(node, "--force-confold", package=first_release(node))
    assert unit_property(node, "ReadWritePaths") == ""
    old_pid = unit_property(node, "MainPID")

    node.write(CONFIG, "prevnt = false\n")
    said = install(node, "--force-confold")
    assert "did you mean prevent?" in said
    assert f"then run: systemctl restart {UNIT}" in said
    assert node.sh(f"dpkg-query --show --showformat='${{db:Status-Status}}' {NAME}") == "installed"
    assert list(node.path(f"{HOME}/site/reconciler/__pycache__").glob("cli.*.pyc"))
    assert node.run("systemctl", "reload", UNIT, check=False).returncode != 0

    # Docker starts only now, so the old daemon meets it with its own files gone.
    container = node.docker.run("--gpus", f"device={GPUS[0].uuid}")
    node.systemctl("daemon-reload")
    wait_until(lambda: container.allowed() == OWN, "a repair by the old daemon")
    assert (unit_property(node, "MainPID"), unit_property(node, "NRestarts")) == (old_pid, "0")

    node.write(CONFIG, "prevent = false\n")
    node.systemctl("restart", UNIT)
    assert unit_property(node, "MainPID") != old_pid
    assert service_can_write(node, HISTORY)


@pytest.mark.kernel
def test_an_upgrade_from_the_first_release_ends_with_a_history_that_can_be_written(node):
    install(node, package=first_release(node))
    container = node.docker.run("--gpus", f"device={GPUS[0].uuid}")
    assert "ReadWritePaths" not in install(node)
    assert state(node) == ("enabled", "active")
    assert service_can_write(node, HISTORY)
    wait_until(lambda: container.allowed() == OWN, "the container to have its GPU")


@pytest.mark.kernel
def test_the_scripts_go_by_the_unit_that_the_operator_wrote(node):
    config = "/etc/my config.toml"
    own_unit = f"/etc/systemd/system/{UNIT}"
    start = f'ExecStart=/usr/bin/reconciler run --config "{config}" --dry-run'
    node.write(own_unit, f"[Service]\nType=notify\n{start}\n[Install]\nWantedBy=multi-user.target\n")
    node.write(config, "prevnt = false\n")
    container = node.docker.run("--gpus", f"device={GPUS[0].uuid}")

    said = install(node)
    assert f"{config}, line 1" in said
    assert f"then run: systemctl daemon-reload && systemctl restart {UNIT}" in said
    assert state(node) == ("enabled", "inactive")
    assert container.allowed() == OWN, "it reloaded systemd with no daemon to repair"

    node.write(config, "prevent = false\n")
    node.write(CONFIG, "not_the_services_config = true\n")
    said = node.sh(f"/var/lib/dpkg/info/{NAME}.postinst configure 0 2>&1")
    assert f"runs from {own_unit} without ReadWritePaths=" in said
    assert state(node) == ("enabled", "active")


@pytest.mark.kernel
def test_installing_to_observe_takes_nothing_and_repairs_nothing(node):
    container = node.docker.run("--gpus", f"device={GPUS[0].uuid}")
    node.write(CONFIG, "dry_run = true\n")
    install(node, "--force-confold")
    assert state(node) == ("enabled", "active")
    assert container.allowed() == OWN
    assert node.reconciler.metric("dry_run") == node.reconciler.metric("containers_at_risk") == 1

    node.systemctl("daemon-reload")
    wait_until(lambda: node.reconciler.metric("containers", state="drifted"), "the report")
    assert container.allowed() == set()
    node.run("reconciler", "once", "--config", "/dev/null")
    assert container.allowed() == OWN


@pytest.mark.kernel
def test_a_reinstall_starts_the_daemon_and_an_upgrade_leaves_a_disabled_one_alone(node):
    install(node)
    node.run("dpkg", "--remove", NAME)
    install(node)
    assert state(node) == ("enabled", "active")
    node.systemctl("disable", "--now", UNIT)
    install(node)
    assert state(node) == ("disabled", "inactive")


@pytest.fixture
def rpm(packages, tmp_path):
    need("rpm", "rpm")
    (package,) = packages.glob("*.rpm")
    return lambda *options: run("rpm", f"--dbpath={tmp_path}", "--query", "--package", package, *options)


def test_the_rpm_has_the_command_the_unit_and_a_config_that_upgrades_keep(rpm):
    listing = rpm("--queryformat=[%{FILENAMES} %{FILEMODES:perms} %{FILEUSERNAME} %{FILEFLAGS:fflags}\n]")
    files = {name: rest for name, *rest in map(str.split, listing.splitlines())}
    assert files["/usr/bin/reconciler"] == ["-rwxr-xr-x", "root"]
    assert files[f"/usr/lib/systemd/system/{UNIT}"] == ["-rw-r--r--", "root"]
    assert files[CONFIG] == ["-rw-r--r--", "root", "cn"]
    assert files[f"{HOME}/site/reconciler/cli.py"] == ["-rw-r--r--", "root"]
    assert [name for name in files if NAME not in name] == ["/usr/bin/reconciler"]


def test_the_rpm_carries_the_scripts(rpm):
    for tag, name in (("POSTIN", "postinstall"), ("PREUN", "preremove")):
        assert rpm(f"--queryformat=%{{{tag}}}") == (CHECKOUT / "packaging/scripts" / name).read_text()


def test_every_python_that_the_package_accepts_has_all_its_compiled_modules(rpm):
    def versions(text):
        return set(re.findall(r"\b(?:python)?(3\.\d+)\b", text))

    accepted = versions(next(line for line in rpm("--requires").splitlines() if "python" in line))
    assert "3.11" in accepted
    for script in ("launcher", "postinstall"):
        assert versions((CHECKOUT / "packaging/scripts" / script).read_text()) == accepted
    listing = rpm("--list")
    assert set(re.findall(rf"{HOME}/bin/python(.+)", listing)) == accepted
    built = set(re.findall(r"(.+)\.cpython-3(\d+)-.+\.so", listing))
    assert f"{HOME}/site/pydantic_core/_pydantic_core" in dict(built)
    assert built == {(module, version[2:]) for module, _ in built for version in accepted}
