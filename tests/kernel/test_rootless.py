"""A container in a user's own cgroups is reported truthfully, and its filter is never changed."""

import json
import os
import secrets

import pytest

from tests.support.waiting import wait_until
from tests.workbench import files
from tests.workbench.files import with_companions

pytestmark = pytest.mark.kernel

SLICE = "/user.slice/user-1000.slice"
MANAGER = f"{SLICE}/user@1000.service"
PODMAN = "user.slice/libpod-{id}.scope"
OWN = with_companions(2)
WORKED = [([[]], ["trusted.gpu-cgroup-reconciler.worked"]), ([[]], [])]


def rootless(bench, name=PODMAN, id=None, mounts=None):
    """As crun lays it out. `inside` is the cgroup that holds its process."""
    top = bench.cgroup(f"{MANAGER}/{name.format(id=id or secrets.token_hex(32))}")
    mounts = bench.hook_mounts(2) if mounts is None else mounts
    top.inside = top.child("container").start([(*mount, "plain") for mount in mounts])
    for folder, _, _ in os.walk(bench.cgroup(MANAGER).path):
        os.chown(folder, 1000, 1000)
    return top


def traces(container):
    return [(each.filter(), each.attributes()) for each in (container, container.inside)]


@pytest.mark.parametrize(
    "name", [PODMAN, "user.slice/docker-{id}.scope", "app.slice/llama.service/libpod-payload-{id}"]
)
def test_one_that_can_open_its_gpu_is_ok_and_raises_no_alarm(v2, name):
    container, without_gpu = rootless(v2, name), rootless(v2, mounts=[])
    report = v2.once()
    listed = report.of(container)
    assert (report.status, listed["state"], set(listed["expected"])) == (0, "ok", OWN)
    assert (listed["excess"], listed["at_risk"], listed["needs_reconciler"]) == ([], False, False)
    assert (report.codes(container), report.of(without_gpu)) == (set(), None)
    assert container.inside.allowed(OWN) == OWN
    assert (traces(container), without_gpu.attributes()) == (WORKED, [])


@pytest.mark.parametrize("denier", ["its slice", "its own cgroup"])
def test_a_denial_from_the_start_is_a_finding_and_no_loss(v2, denier):
    container = rootless(v2)
    cgroup = (v2.cgroup(SLICE) if denier == "its slice" else container).wipe()
    before = traces(container), cgroup.filter()
    report = v2.once()
    assert (report.status, report.state(container), report.of(container)["missing"]) == (0, "ignored", [])
    assert f"on {cgroup.name}" in report.messages(container)["parent-denies"]
    assert (container.inside.allowed(), (traces(container), cgroup.filter())) == (set(), before)


def test_file_permissions_that_keep_it_out_are_reported(v2):
    container = rootless(v2)
    files.write(v2.root / "user", "1000 1000")
    container.inside.tell("become")
    for node in v2.dev.glob("nvidia*"):
        node.chmod(0o666)
    v2.configure(sweep_interval=0.2)
    daemon = v2.daemon()
    daemon.wait_for("containers", 1, state="ok")

    (v2.dev / "nvidia2").chmod(0o660)
    daemon.wait_for("containers", 1, state="unknown")
    assert v2.once().messages(container)["node-permissions"].endswith("open /dev/nvidia2")
    os.chown(v2.dev / "nvidia2", 0, 1000)
    daemon.wait_for("containers", 1, state="ok")


def test_the_daemon_follows_its_start_a_denial_and_its_end(v2):
    v2.configure(sweep_interval=0.2)
    daemon = v2.daemon()
    container = rootless(v2)
    daemon.wait_for("containers", 1, state="ok")
    users = v2.cgroup(SLICE).wipe()
    daemon.wait_for("containers", 1, state="failed")
    users.detach()
    daemon.wait_for("containers", 1, state="ok")
    assert traces(container) == WORKED
    container.inside.remove()
    container.remove()
    daemon.wait_for("containers", 0, state="ok")


def test_once_and_a_restarted_daemon_know_that_it_had_its_devices(v2):
    container = rootless(v2)
    v2.cli("once", "--dry-run")
    assert container.attributes() == []
    v2.daemon().stop()
    v2.cgroup(SLICE).wipe()
    newcomer = rootless(v2)
    report = v2.once()
    assert (report.status, report.state(container), report.state(newcomer)) == (1, "failed", "ignored")
    daemon = v2.daemon()
    daemon.wait_for("containers", 1, state="failed")
    daemon.wait_for("containers", 1, state="ignored")


def test_the_id_of_another_container_gains_it_nothing(v2):
    other = v2.gpu_container(0)
    container = rootless(v2, id=other.id).wipe()
    report = v2.once()
    assert (report.state(other), other.allowed()) == ("repaired", with_companions(0))
    assert (report.of(container)["name"], container.inside.allowed()) == (
        f"rootless-1000-{other.id[:12]}",
        set(),
    )
    [explained] = json.loads(v2.cli("explain", other.id[:12], "-o", "json").stdout)["containers"]
    assert explained["cgroup"] == other.name


def test_it_does_not_stop_the_repair_of_a_configured_cgroup_above_it(v2):
    v2.configure(f'[[cgroups]]\nmatch = "{MANAGER}"\ngpus = ["nvidia2"]\n')
    container = rootless(v2)
    v2.daemon()
    v2.cgroup(MANAGER).wipe()
    wait_until(lambda: container.inside.allowed() == OWN, "the repair")
