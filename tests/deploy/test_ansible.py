"""The role, through the real ansible-playbook, beside a GPU container whose prober must never be refused."""

import hashlib
import json
import shutil
import subprocess
import tomllib

import pytest

from tests.rig import GPUS, wait_until
from tests.support import LONG, packages, size

from . import first_release, redhat, triggers, versions
from .controller import ANSIBLE, BIN, ROLE, Controller, environment
from .installer import RUNNING, Installer, leftovers
from .support import CONFIG, HISTORY, NAME, UNIT, long_only, service_can_write, unit_property
from .workload import OWN, gpu_container, is_recorded, undisturbed

KINDS = ["tar", "deb", "rpm"]
ENABLE = {"ansible.builtin.systemd_service": {"name": NAME, "enabled": True, "state": "started"}}
CHECK = ("--check", "--diff")
CACHE = f"/var/cache/{NAME}"
SETTINGS = {
    "sweep_interval": 7.5,
    "exclude": ['a "b" \\ ü 😀\n', "$HOME 'c'"],
    "cgroups": [{"match": "/mesos/*"}, {"match": "/batch/*", "gpus": [GPUS[1].uuid]}],
    "paths": {"bundles": [], "cdi": ["/etc/cdi"]},
    "repair_lxc": True,
}


class Node:
    """A rig with no reconciler, where a package that owned a unit would reload systemd."""

    def __init__(self, rig, kind, home):
        self.rig, self.controller = rig, Controller(rig, home)
        self.role = self.controller.role
        self.package = packages.artifact(kind)
        self.installer = Installer(rig.sh, kind)
        if kind == "rpm":
            redhat.convert(rig)
        if kind != "tar":
            self.installer.add_trigger()

    @property
    def pid(self):
        return unit_property(self.rig, "MainPID")

    @property
    def is_observing(self):
        return json.loads(self.rig.run("reconciler", "status", "--output=json").stdout)["daemon"]["dry_run"]

    @property
    def files(self):
        """Each file of the installation, with the time of its last change."""
        places = "/etc /opt /usr/bin /usr/local /usr/lib/systemd /usr/lib/gpu-* /var/cache"
        return self.rig.sh(f"find {places} -path '*reconciler*' -printf '%p %C@\\n' 2>/dev/null | sort")

    def unchanged_by(self, *options, **variables):
        before = self.files, self.pid
        play = self.role(*options, **variables)
        assert (self.files, self.pid) == before
        return play


@pytest.fixture
def nodes(boot, tmp_path):
    def node(kind, **options):
        share = {first_release.folder("amd64"): "/first", triggers.folder(): "/triggers"}
        return Node(boot(product=False, share=share, **options), kind, tmp_path)

    return node


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def test_ansible_lint_passes_it(tmp_path):
    copy = shutil.copytree(ANSIBLE, tmp_path / "ansible")
    (tmp_path / "ansible.cfg").touch()
    done = subprocess.run(
        [BIN / "ansible-lint", "--offline", "--nocolor"],
        cwd=copy,
        env=environment(tmp_path),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Profile 'production' was required, and it passed" in done.stdout + done.stderr


@pytest.mark.kernel
@pytest.mark.parametrize("kind", size(["tar"], KINDS))
def test_no_open_fails_from_observing_to_repairing_to_removal(nodes, kind):
    node = nodes(kind)
    rig, container = node.rig, gpu_container(node.rig)
    wanted = {"package": node.package, "sha256": sha256(node.package), "config": SETTINGS}
    with undisturbed(container):
        assert node.unchanged_by(*CHECK, **wanted).changed > 0

        node.role(**wanted)
        assert (node.installer.state, node.is_observing) == (RUNNING, True)
        assert tomllib.loads(rig.read(CONFIG)) == {"dry_run": True, **SETTINGS}
        assert (is_recorded(container), container.unit_devices() & OWN) == (True, set())
        assert node.unchanged_by(**wanted).changed == 0
        if LONG:
            assert node.unchanged_by(*CHECK, **wanted).changed == 0
            assert "+dry_run = false" in node.unchanged_by(*CHECK, **wanted, mode="repair").output

        pid = node.pid
        node.role(mode="repair")
        container.wait_for_prevention(OWN)
        assert (node.is_observing, node.pid) == (False, pid)

        assert "still needs the reconciler" in node.unchanged_by(state="absent", fails=True).output
        node.role(state="absent", force_removal=True)
        if LONG:
            assert node.unchanged_by(state="absent").changed == 0
    assert (node.installer.state[-1], node.installer.reloads) == ("inactive", 0)
    assert [path for path in leftovers(rig) if not path.startswith("/etc/")] == []
    assert (rig.path(CACHE).exists(), rig.path(HISTORY).exists()) == (False, True)


@pytest.mark.kernel
@pytest.mark.parametrize("kind", size(["deb"], KINDS))
def test_a_bad_config_starts_no_repair_and_replaces_nothing(nodes, kind):
    node = nodes(kind)
    rig, container = node.rig, gpu_container(node.rig)
    rig.write(CONFIG, "prevent = true\n")
    with undisturbed(container):
        play = node.role(package=node.package, mode="repair", config={"exclud": ["*"]}, fails=True)
    assert "did you mean exclude?" in play.output
    assert rig.read(CONFIG) == "dry_run = true\nprevent = true\n"
    assert (node.is_observing, container.unit_devices() & OWN, node.installer.reloads) == (True, set(), 0)


@pytest.mark.kernel
@pytest.mark.parametrize("kind", size(["tar"], KINDS))
def test_enabling_it_with_systemd_service_changes_nothing_in_a_dry_run(nodes, kind):
    node = nodes(kind)
    rig, container = node.rig, gpu_container(node.rig)
    rig.write(CONFIG, "dry_run = true\n")
    rig.copy_in(node.package, f"/packages/new.{kind}")
    with undisturbed(container):
        if kind == "tar":
            rig.sh("tar -xf /packages/new.tar -C /opt")
            rig.sh(rig.sh(f"/opt/{NAME}/bin/reconciler install-unit --enable").splitlines()[1])
        else:
            node.installer.install()
        assert node.controller.tasks(ENABLE).changed == 0
    assert (node.installer.state, node.installer.reloads) == (RUNNING, 0)

    # The same task does take the GPUs where the unit is not enabled yet.
    rig.systemctl("disable", "--no-reload", UNIT)
    assert node.controller.tasks(ENABLE).changed == 1
    assert (node.installer.reloads, container.allowed()) == (1, set())


@long_only
@pytest.mark.kernel
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["observe", "repair"])
def test_an_upgrade_that_changes_the_unit_reloads_only_beside_protected_containers(nodes, kind, mode):
    node = nodes(kind)
    rig = node.rig
    node.role(package=versions.earlier(kind), mode=mode)
    rig.sh(f"sed -i 's/^Description=.*/Description=Older/' {unit_property(rig, 'FragmentPath')}")
    rig.systemctl("daemon-reload")
    # As after a boot: systemd keeps a unit that a target wants loaded, even while it is stopped.
    rig.systemctl("start", "multi-user.target")
    # The container then owes its record and its protection to the upgrade alone.
    rig.systemctl("stop", UNIT)
    container, reloads = gpu_container(rig), node.installer.reloads
    with undisturbed(container):
        assert node.unchanged_by(*CHECK, package=node.package, mode=mode).changed > 0
        play = node.role(package=node.package, mode=mode)
        assert node.unchanged_by(package=node.package, mode=mode).changed == 0
    is_safe = mode == "repair"
    assert (node.installer.state, is_recorded(container)) == (RUNNING, True)
    assert node.installer.reloads - reloads == is_safe
    assert ("runs under its old unit" in play.output) != is_safe
    assert (unit_property(rig, "Description") != "Older") == is_safe
    assert rig.sh(f"ls {CACHE}").split() == ["applied.toml", node.package.name]


@long_only
@pytest.mark.kernel
@pytest.mark.parametrize("kind", KINDS)
def test_a_failed_upgrade_still_leaves_a_whole_daemon_and_stops_repair(nodes, kind):
    node = nodes(kind)
    node.role(package=versions.earlier(kind), mode="repair", config={"sweep_interval": 7})
    container, pid = gpu_container(node.rig), node.pid
    with undisturbed(container):
        node.role(package=node.package, config={"sweep_interval": "often"}, fails=True)
    assert tomllib.loads(node.rig.read(CONFIG)) == {"dry_run": True, "sweep_interval": 7}
    assert (node.installer.state, node.is_observing, node.pid != pid) == (RUNNING, True, True)


@long_only
@pytest.mark.kernel
def test_a_config_that_only_the_daemon_refuses_is_taken_back_and_repair_still_stops(nodes):
    node = nodes("deb")
    node.role(package=node.package, mode="repair")
    assert "did you mean" in node.unchanged_by(*CHECK, config={"prevnt": False}, fails=True).output
    server = serve(node.rig)
    taken = {"listen": "127.0.0.1:8000"}
    for mode in ("repair", "observe"):
        assert "the new config is refused" in node.role(mode=mode, config=taken, fails=True).output
        assert tomllib.loads(node.rig.read(CONFIG)) == {"dry_run": mode == "observe"}
    assert node.is_observing
    server.stop()
    node.role(config=taken)
    assert node.rig.sh("curl --silent 127.0.0.1:8000/healthz") == "ok"
    assert node.rig.sh(f"ls /etc/{NAME}").split() == ["reconciler.toml", "reconciler.toml.dpkg-dist"]


def serve(rig):
    """Serves /srv on the rig's own loopback."""
    server = rig.spawn("python3", "-m", "http.server", "--bind=127.0.0.1", "--directory=/srv", "8000")
    wait_until(lambda: rig.run("curl", "127.0.0.1:8000", check=False).returncode == 0, "the server")
    return server


@long_only
@pytest.mark.kernel
@pytest.mark.parametrize("has_checksum", [True, False])
def test_the_file_can_come_from_a_url(nodes, has_checksum):
    node = nodes("deb")
    node.rig.copy_in(node.package, f"/srv/{node.package.name}")
    serve(node.rig)
    url = f"http://127.0.0.1:8000/{node.package.name}?token=1"
    wanted = {"package": url, "sha256": sha256(node.package) if has_checksum else ""}
    assert node.unchanged_by(*CHECK, **wanted).changed > 0
    for source in (url, node.package) if has_checksum else ():
        assert sha256(node.package) in node.role(package=source, sha256="0" * 64, fails=True).output
        assert not node.rig.path("/usr/bin/reconciler").exists()
    node.role(**wanted)
    assert node.installer.state == RUNNING
    assert (node.unchanged_by(**wanted).changed, node.unchanged_by(*CHECK, **wanted).changed) == (0, 0)


@long_only
@pytest.mark.kernel
@pytest.mark.parametrize("kind", ["tar", "deb"])
def test_a_moved_history_restarts_the_service_and_waits_for_a_harmless_reload(nodes, kind):
    node = nodes(kind)
    rig, container = node.rig, gpu_container(node.rig)
    first, second, third = ({"paths": {"history": f'/srv/{name} "100%n" $HOME'}} for name in "abc")
    with undisturbed(container):
        node.role(package=node.package, config=first)
        assert service_can_write(rig, first["paths"]["history"])
        assert node.unchanged_by(package=node.package, config=first).changed == 0

        assert "cannot write its history" in node.role(config=second, fails=True).output
        assert node.installer.reloads == 0

        node.role(mode="repair", config=third)
    assert (service_can_write(rig, third["paths"]["history"]), node.installer.reloads) == (True, 1)


@long_only
@pytest.mark.kernel
@pytest.mark.parametrize("kind", KINDS)
def test_it_starts_a_disabled_service_removes_an_unneeded_one_and_installs_again(nodes, kind):
    node = nodes(kind)
    rig = node.rig
    node.role(package=node.package)
    container = gpu_container(rig)
    with undisturbed(container):
        rig.systemctl("disable", "--now", "--no-reload", UNIT)
        assert "no daemon answers" in node.unchanged_by(state="absent", fails=True).output
        assert node.unchanged_by(*CHECK).changed > 0
        node.role()
        assert node.installer.state == RUNNING
    container.remove()
    wait_until(lambda: "no GPU container" in rig.sh("reconciler status"), "the daemon to notice")
    assert node.unchanged_by(*CHECK, state="absent").changed > 0
    node.role(state="absent")
    assert node.installer.state[-1] == "inactive"
    node.role(package=node.package, mode="repair")
    assert (node.installer.state, node.is_observing, node.installer.reloads) == (RUNNING, False, 0)


@pytest.mark.kernel
def test_a_bad_variable_is_named_and_changes_nothing(nodes):
    node = nodes("tar")
    faults = [
        (
            {"package": "x.zip", "sha256": "abc", "config": {"dry_run": False}},
            ["must name a .deb", "must be 64", "without dry_run"],
        )
    ]
    if LONG:
        faults += [
            ({"mode": "repiar"}, [f"{ROLE}_mode must be one of: observe, repair"]),
            ({"config": ["a"], "force_removal": "maybe"}, [f"{ROLE}_config", f"{ROLE}_force_removal"]),
            ({}, [f"Nothing is installed, so set {ROLE}_package"]),
        ]
    for variables, messages in faults:
        failures = [
            line
            for line in node.unchanged_by(**variables, fails=True).output.splitlines()
            if line.startswith(("failed:", "fatal:"))
        ]
        assert [message for message in messages if message not in "\n".join(failures)] == []


@long_only
@pytest.mark.kernel
def test_a_node_that_the_role_cannot_manage_is_left_alone(nodes):
    node = nodes("deb")
    rig = node.rig

    def refusal(package=node.package):
        return node.unchanged_by(package=package, fails=True).output.partition("\nfailed:")[2].splitlines()[0]

    rig.systemctl("mask", "--no-reload", UNIT)
    assert "The service is masked" in refusal()
    rig.systemctl("unmask", "--no-reload", UNIT)
    rig.write(f"/etc/systemd/system/{UNIT}", "[Service]\nExecStart=/opt/uv/tools/bin/reconciler run\n")
    assert "runs another installation" in refusal()
    rig.run("rm", f"/etc/systemd/system/{UNIT}")
    node.installer.install_first_release()
    assert "This node has 0.1.0" in refusal()
    rig.copy_in(node.package, "/packages/new.deb")
    node.installer.install()
    assert "both a package and the tarball" in refusal(packages.artifact("tar"))
