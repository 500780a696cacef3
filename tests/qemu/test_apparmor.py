"""The service beside Docker's containers, with AppArmor enforcing. test_helm.py does that for the chart."""

import json

import pytest

from tests.qemu import apparmor
from tests.qemu.engines import DEBIAN_RUNC, SID_RUNC
from tests.qemu.machine import wait_for
from tests.qemu.product import UNIT
from tests.rig.standins.driver import GPUS

pytestmark = [pytest.mark.apparmor, pytest.mark.own_boot]

GPU, PROFILE = GPUS[0], "docker-default"
OPTIONS = ("--label=gpu-cgroup-reconciler/restart=true", "--volume=/bin/busybox:/bin/busybox:ro")


def refused_job(node, container, first=":"):
    """The PID of another user's process that has failed to open a GPU."""
    known = node.run("pgrep -f '^busybox sleep' || true").split()
    script = f"{first}; true </dev/nvidiactl; exec busybox sleep 3600"
    node.docker("exec", "--detach", "--user=1000", container.name, "busybox", "sh", "-c", script)
    [pid] = wait_for(lambda: {*node.run("pgrep -f '^busybox sleep' || true").split()} - {*known}, "the job")
    assert apparmor.profile_of(node.machine, pid) == f"{PROFILE} (enforce)"
    return int(pid)


def check_repair_and_prevention(node, container):
    devices = node.driver.devices_of(GPU)
    node.docker.update(container)
    container.wait_until_has_only(devices)
    assert node.reconciler.repairs() > 0 == node.reconciler.repairs("failed")

    node.reconciler.configure()
    node.reconciler.reload()
    container.wait_until_prevented(devices)
    assert node.reconciler.metric('source_up{source="systemd"}') == 1, "it must not need the private socket"
    node.reconciler.stop()
    node.docker.update(container)
    node.reload_systemd()
    container.assert_has_only(devices)


@pytest.mark.parametrize(
    ("cgroups", "runc", "own_profile"),
    [
        ("v1", DEBIAN_RUNC, "unconfined"),
        ("v2", DEBIAN_RUNC, "unconfined"),
        pytest.param("v2", SID_RUNC, "unconfined", marks=pytest.mark.debian("sid")),
        # From AppArmor 4, as on Ubuntu 24.04, a pod that asks for no profile inherits that of runc.
        pytest.param("v2", SID_RUNC, "runc", marks=pytest.mark.debian("sid")),
    ],
)
def test_the_service_looks_after_a_confined_container(node, cgroups, runc, own_profile, record):
    machine, reconciler = node.machine, node.reconciler
    node.docker.start(runc=runc)
    container = node.docker.run_with(GPU, *OPTIONS)
    apparmor.assert_confined(container, PROFILE)

    if own_profile != "unconfined":
        machine.write(f"/etc/systemd/system/{UNIT}.d/rig.conf", f"[Service]\nAppArmorProfile={own_profile}\n")
    reconciler.start(prevent=False, dry_run=True)
    daemon = node.run(f"systemctl show --value -p MainPID {UNIT}")
    assert apparmor.profile_of(machine, daemon).removesuffix(" (unconfined)") == own_profile
    node.docker.update(container)
    reconciler.wait_for("drift_total", 1)
    jobs = {refused_job(node, container), refused_job(node, container, "trap '' TERM")}
    assert reconciler.audit().state(container) == "drifted"

    reconciler.configure(prevent=False, restart_grace=5)
    reconciler.reload()
    reconciler.wait_for("outage_duration_seconds_count", 1)
    [incident] = reconciler.history(container.id)
    assert {each["pid"] for each in incident["processes"]} == jobs
    assert {each["command"] for each in incident["processes"]} == {"busybox"}
    if cgroups == "v2":
        reconciler.wait_for("signals_total", 2, signal="SIGTERM")
        reconciler.wait_for("signals_total", 1, signal="SIGKILL")
        wait_for(lambda: machine.attempt("pgrep -f '^busybox sleep'").returncode, "the jobs to end")

    # These look through /proc at the container's root, descriptors and environment.
    assert int(machine.call("ask", container.pid, f"hold {GPU.path}")) == 0
    for command in (("doctor",), ("explain", container.name)):
        done = reconciler(*command, "--output=json")
        [entry] = filter(container.is_entry, json.loads(done.stdout)["containers"])
        assert entry["state"] == "ok"
        assert "Permission denied" not in done.stdout + done.stderr
    assert f"held by PID {container.pid} " in reconciler("release", container.name).stdout
    reconciler("release", container.name, "--undo")

    # The next refusal would otherwise end the probe itself.
    reconciler.configure(prevent=False, restart_processes=False)
    reconciler.reload()
    check_repair_and_prevention(node, container)
    assert apparmor.denials(machine) == []

    is_mediated = apparmor.mediates_dbus(machine)
    assert apparmor.may_call_systemd(machine, PROFILE) != is_mediated
    record(f"dbus-daemon mediates: {is_mediated}; {node.run('apparmor_parser --version').splitlines()[0]}")
