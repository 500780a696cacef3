"""What the report says is true, under real Docker and systemd."""

import json
import os
import time

import pytest

from tests.patches import kernels
from tests.rig import GPUS, devices_of
from tests.support.engines import HOOK
from tests.support.guest import syscalls
from tests.support.history import pids
from tests.workbench import shapes

from . import steps
from .steps import start_daemon
from .test_incidents import start_process

pytestmark = pytest.mark.kernel

GPU = ("--gpus", f"device={GPUS[0].uuid}")
GIVEN = devices_of(GPUS[0])


def test_a_restarted_daemon_and_once_decide_without_docker(rig):
    container, excluded = rig.docker.run(*GPU, name="trainer"), rig.docker.run(*GPU, name="left-alone")
    opted_out = rig.docker.run(*GPU, "--label=gpu-cgroup-reconciler/ignore=true")
    start_daemon(rig, exclude=["left-*"]).stop()
    rig.docker.process.stop()

    steps.wipe(rig, container, excluded, opted_out)
    report = rig.reconciler.once()
    assert (report.of(container)["name"], report.state(container)) == ("trainer", "repaired")
    daemon = rig.reconciler.start()
    steps.see_daemon_repair(rig, daemon, container, GIVEN)
    assert excluded.allowed() == opted_out.allowed() == set()


@pytest.mark.cgroup_v1
def test_a_parent_that_a_service_account_owns(rig_v1):
    rig = rig_v1
    rig.sh("cd /sys/fs/cgroup/devices; mkdir -p hadoop-yarn/job; chown -R nobody hadoop-yarn")
    rig.docker("version")
    daemon = start_daemon(rig)
    container = rig.docker.run(*GPU, "--cgroup-parent=/hadoop-yarn/job")
    daemon.wait_for("containers", 1, state="ok")
    steps.see_daemon_repair(rig, daemon, container, GIVEN)
    assert rig.reconciler.audit().state(container) == "ok"
    container.remove()
    daemon.wait_for("containers", 0)


def test_a_volume_of_the_hosts_dev_and_a_device_that_a_reload_takes(rig):
    rig.sh("mknod /dev/spare c 120 0")
    sees = rig.docker.run("--volume=/dev:/host-dev", name="sees")
    plain, lost = rig.docker.run("--tty"), rig.docker.run("--device=/dev/spare", name="lost")
    steps.reload(rig)
    assert (rig.reconciler.once().containers, sees.allowed()) == ([], set())
    assert "may not open" in " ".join(rig.reconciler("explain", "sees").stdout.split())
    findings = json.loads(rig.reconciler("doctor", "--output=json").stdout)["findings"]
    named = {(f["container"], f["code"], f["message"].partition(":")[0]) for f in findings if f["container"]}
    assert named == {(sees.id, "node-not-allowed", "sees"), (lost.id, "device-lost", "lost")}, plain.id


def test_a_device_from_a_vendors_hook_needs_a_place_in_the_spec(rig):
    rig.sh("mknod /dev/spare c 120 0; mknod /dev/linked c 121 0; mkdir -p /dev/char")
    rig.sh("ln -s ../linked /dev/char/121:0")
    rig.docker.run("--device=/dev/spare", name="unlinked")
    hooked, beside_gpu = rig.docker.run(name="hooked"), rig.docker.run(*GPU, name="beside-gpu")
    as_advised = rig.docker.run("--device=/dev/linked")
    for container in (hooked, beside_gpu):
        grant = f"import runpy; runpy.run_path({HOOK!r})['grant_v2']({container.directory!r}, [(121, 0)])"
        rig.run("python3", "-c", grant)

    findings = json.loads(rig.reconciler("doctor", "--output=json").stdout)["findings"]

    advice = {
        frozenset(f["message"].partition(": ")[2].split(", ")): ("--device" in f["hint"], "link" in f["hint"])
        for f in findings
        if f["code"] == "other-devices-at-risk"
    }
    assert advice == {
        frozenset({"hooked (c 121:0 rw)", "beside-gpu (c 121:0 rw)"}): (True, False),
        frozenset({"unlinked (c 120:0 rw)"}): (False, True),
    }
    steps.reload(rig)
    assert [each.allowed(["121:0"]) for each in (hooked, as_advised)] == [set(), {"121:0"}]


def test_a_change_that_systemd_could_not_save(rig):
    container = rig.docker.run(*GPU)
    drop_ins = f"/run/systemd/transient/{container.unit}.d"
    fill = 'cp -a "$1" /tmp/kept; mount -t tmpfs -o size=64k full "$1"; cp -a /tmp/kept/. "$1"\n'
    rig.sh(fill + 'cat /dev/zero >"$1/filler" || true', drop_ins)
    report = rig.reconciler.once()
    assert container.unit_devices() >= GIVEN
    assert (
        report.of(container)["at_risk"],
        "could not save" in report.messages(container)["not-prevented"],
    ) == (
        True,
        True,
    )

    daemon = start_daemon(rig, prevent=True, sweep_interval=0.5)
    assert daemon.metric("containers_at_risk") == 1
    rig.run("rm", f"{drop_ins}/filler")
    daemon.wait_for("containers_at_risk", 0)
    daemon.stop()
    steps.reload(rig)
    assert container.allowed() == GIVEN


def test_a_loss_that_the_unit_explains_ends_with_its_change_and_another_does_not(rig):
    container = rig.docker.run(*GPU)
    steps.wipe(rig, container)
    entry = rig.reconciler.once().of(container)
    assert (entry["state"], entry["at_risk"], entry["needs_reconciler"]) == ("repaired", False, True)

    # As a runtime does that rewrites the filter itself.
    program = syscalls.load(shapes.runc([shapes.Rule(major=major) for major in (1, 5, 136)]))
    syscalls.attach(rig.path(container.directory), program)
    os.close(program)
    assert rig.reconciler.once().state(container) == "repaired"
    assert rig.reconciler.audit().of(container)["at_risk"] is True


def test_the_clock_is_set_back_after_a_reload(rig):
    container = rig.docker.run(*GPU)
    lost_at = time.monotonic()
    steps.wipe(rig, container)
    stuck = start_process(rig, container, 1000)
    assert rig.reconciler("once", patch=kernels.clock_set_by(-3600)).returncode == 0
    [incident] = rig.reconciler.history()
    assert (incident["trigger"]["kind"], pids(incident["processes"])) == ("daemon-reload", {stuck})
    assert 0 < incident["outage_seconds"] < time.monotonic() - lost_at


def test_an_update_that_follows_an_unseen_change_is_not_blamed(rig):
    container = rig.docker.run(*GPU)
    steps.set_property(rig, container)
    time.sleep(1.5)
    rig.docker("update", "--restart=always", container.id)
    rig.reconciler.once()
    assert rig.reconciler.history()[0]["trigger"]["kind"] in ("unit-change", "unknown")


def test_a_device_that_somebody_else_added_to_the_unit_is_no_sign_of_safety(rig):
    """runc 1.1.5 leaves it out, since it has no link in /dev/char."""
    container = rig.docker.run(f"--device={GPUS[0].path}")
    time.sleep(0.02)
    container.set_property(f"DeviceAllow=/dev/char/{GPUS[0].number} rwm")
    entry = rig.reconciler.audit().of(container)
    assert (entry["at_risk"], entry["needs_reconciler"]) == (False, True)
