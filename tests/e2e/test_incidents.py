"""What real triggers leave in the history, and whether a container needs us, against what a reload does."""

import json
import time

import pytest

from tests.rig import GPUS, Pod, devices_of
from tests.support.history import pids, unix_time
from tests.workbench.processes import TICKS_APART

from .steps import (
    docker_update,
    reexec,
    reload,
    repair_once,
    replace_device_list,
    replay_systemd,
    set_property,
    start_daemon,
)

GPU = ("--gpus", f"device={GPUS[0].uuid}")
GIVEN = devices_of(GPUS[0])


def start_process(rig, container, seconds):
    """Returns its PID. `seconds` tells it from the others."""
    time.sleep(TICKS_APART)
    rig.docker("exec", "--detach", container.id, "sleep", seconds)
    pid = rig.reconciler.wait_until(lambda: rig.sh(f"pgrep -xf 'sleep {seconds}' || true"), "the process")
    time.sleep(TICKS_APART)
    return int(pid)


@pytest.mark.parametrize("systemd", [247, 252, 254])
def test_each_of_systemds_triggers_is_named(boot, systemd):
    rig = boot(2, systemd=systemd)
    container = rig.docker.run(*GPU)
    daemon = start_daemon(rig)

    def reload_from_a_service(rig, _):
        rig.run("systemd-run", "--wait", "--unit=upgrade", "systemctl", "daemon-reload")

    steps = (reload_from_a_service, set_property, reexec, reload, set_property)
    for count, step in enumerate(steps, 1):
        step(rig, container)
        daemon.wait_for_repairs(count)
    incidents = rig.reconciler.history.wait_for(*["repaired"] * len(steps), of=[container.name])
    triggers = [incident["trigger"] for incident in incidents]
    kinds = ["unit-change" if step is set_property else "daemon-reload" for step in steps]
    assert [trigger["kind"] for trigger in triggers] == kinds
    assert all(incident["lost_at_is_exact"] for incident in incidents)
    assert "CPUWeight" in triggers[-1]["detail"] and "re-executed" in triggers[2]["detail"]
    assert triggers[0]["caller"] == ("upgrade.service" if systemd >= 253 else None)
    assert ("upgrade.service" in triggers[0]["detail"]) == (systemd >= 253)
    assert daemon.metric("incidents_total", trigger="daemon-reload") == 3


@pytest.mark.parametrize("version", [1, 2])
def test_a_runtime_update_is_told_from_other_writers(boot, version):
    rig = boot(version, runc="rc93")
    container = rig.docker.run(*GPU)
    daemon = start_daemon(rig)

    def triggers_of(step):
        known = len(rig.reconciler.history())
        step(rig, container)
        container.wait_for_access(GIVEN)
        daemon.wait_until(
            lambda: daemon.metric("outage_duration_seconds_count") == daemon.metric("drift_total"),
            "the incidents",
        )
        return {incident["trigger"]["kind"] for incident in rig.reconciler.history()[known:]}

    assert triggers_of(docker_update) == {"runtime-update"}
    assert triggers_of(replay_systemd if version == 1 else set_property) == {
        "unknown" if version == 1 else "unit-change"
    }


def begin_slow_update(rig, container):
    """Replays `runc update` up to the point where it saves its state. Returns a function that lets it finish.

    The rig has no controllers, so the real command cannot set a resource here.
    """
    state = rig.sh(f"ls /run/docker/runtime-runc/moby/{container.id}/state.json")
    rig.sh("cp /bin/sh /run/rig/runc; mkfifo /run/rig/go-on")
    script = f"systemctl set-property {container.unit} CPUWeight=200; read _ </run/rig/go-on; touch {state}"
    rig.spawn("/run/rig/runc", "-c", script)
    return lambda: rig.sh("echo >/run/rig/go-on")


def test_a_slow_runtime_update_is_not_taken_for_a_unit_change(rig):
    container = rig.docker.run(*GPU)
    daemon = start_daemon(rig)
    finish = begin_slow_update(rig, container)
    daemon.wait_for_repairs(1)
    time.sleep(2.5)  # longer than an update takes on a healthy node
    finish()
    [incident] = rig.reconciler.history.wait_for("repaired")
    assert incident["trigger"]["kind"] == "runtime-update"


def test_a_daemon_that_stops_during_a_runtime_update_blames_nobody(rig):
    container = rig.docker.run(*GPU)
    daemon = start_daemon(rig)
    begin_slow_update(rig, container)
    daemon.wait_for_repairs(1)
    assert daemon.stop() == 0
    kinds = [incident["trigger"]["kind"] for incident in rig.reconciler.history()]
    # A stop allows under a second for the history, which a busy machine may not get.
    assert kinds == ["unknown"] or (not kinds and "incidents are lost" in daemon.log)


def test_one_reload_is_one_cause_and_a_pod_has_one_name(rig):
    pods = [Pod(f"job-{number}", (GPUS[number],), "ml") for number in range(4)]
    rig.kubelet.allocate(*pods)
    containers = [rig.kubelet.run_dockershim(pods[0]), *map(rig.kubelet.run_cri, pods[1:])]
    daemon = start_daemon(rig, log_format="json")
    reload(rig)
    incidents = rig.reconciler.history.wait_for(*["repaired"] * 4)
    assert len({json.dumps(incident["trigger"]) for incident in incidents}) == 1
    assert (
        rig.reconciler("history").stdout.count(
            "systemd was reloaded. This affected 4 of the containers above."
        )
        == 1
    )
    daemon.wait_until(lambda: "devices were lost because" in daemon.log, "the cause")

    lines = [json.loads(line) for line in daemon.log.splitlines()]
    assert [line["incidents"] for line in lines if "trigger" in line] == [4]
    logged = {(line["pod"], line["container"]) for line in lines if line.get("result") == "repaired"}
    labels = [s.labels for s in daemon.samples() if s.name == "gpu_cgroup_container_missing_devices"]
    assert logged == {(f"{each['namespace']}/{each['pod']}", each["container"]) for each in labels}

    containers[0].remove()
    assert [incident["id"] for incident in rig.reconciler.history("ml/job-0")] == [containers[0].id]


def test_once_finds_the_first_reload_and_blames_no_trigger_in_doubt(rig):
    container, doubtful = rig.docker.run(*GPU), rig.docker.run(*GPU)
    earlier = start_process(rig, container, 1001)
    set_property(rig, doubtful)
    before = time.time()
    reload(rig)
    after = time.time()
    hurt = start_process(rig, container, 1002)
    reload(rig)

    report = repair_once(rig)
    [incident] = rig.reconciler.history(container.name)
    assert (incident["trigger"]["kind"], incident["lost_at_is_exact"]) == ("daemon-reload", False)
    assert before < unix_time(incident["lost_at"]) < after
    assert pids(incident["processes"]) == pids(report.of(container)["needs_restart"]) == {hurt}
    assert earlier in pids(incident["possible_processes"])
    [incident] = rig.reconciler.history(doubtful.name)
    assert (
        incident["trigger"]["kind"] == "unknown"
        and "unit-change or daemon-reload" in incident["trigger"]["detail"]
    )


@pytest.mark.parametrize("history", ["kept", "removed"])
def test_an_unheard_loss_is_not_dated_by_a_reload_that_was_repaired(rig, history):
    container = rig.docker.run(*GPU)
    reload(rig)
    repair_once(rig)
    healthy = start_process(rig, container, 1001)
    if history == "removed":
        rig.sh("rm -r /var/lib/gpu-cgroup-reconciler")
    before = time.time()
    reload(rig)
    hurt = start_process(rig, container, 1002)
    repair_once(rig)
    incident = rig.reconciler.history()[-1]
    assert before < unix_time(incident["trigger"]["at"]) < unix_time(incident["lost_at"])
    assert (pids(incident["processes"]), healthy in pids(incident["possible_processes"])) == ({hurt}, True)


def test_a_harmless_reload_is_not_blamed_for_what_follows(rig):
    container = rig.docker.run(*GPU)
    daemon = start_daemon(rig, prevent=True, sweep_interval=0.5)
    container.wait_for_prevention(GIVEN)
    daemon.wait_for("containers_at_risk", 0)
    reload(rig)
    replace_device_list(container, ["/dev/null rwm"])
    [incident] = rig.reconciler.history.wait_for("repaired")
    assert incident["trigger"]["kind"] == "unit-change"

    container.wait_for_prevention(GIVEN)
    reload(rig)
    healthy = start_process(rig, container, 1001)
    before = time.time()
    rig.load_driver(507)
    incident = rig.reconciler.history.wait_for("repaired", "ongoing")[1]
    assert (incident["trigger"]["kind"], incident["lost_at_is_exact"]) == ("unknown", False)
    assert unix_time(incident["lost_at"]) > before and healthy not in pids(incident["processes"])


def test_a_new_unit_is_not_dated_by_a_reload_from_before_it(rig):
    rig.reconciler.configure('[[cgroups]]\nmatch = "/system.slice/job.service"\ngpus = ["nvidia0"]')
    reload(rig)
    before = time.time()
    rig.run("systemd-run", "--unit=job", "--property=DevicePolicy=closed", "sleep", "3600")
    rig.reconciler.once()
    [incident] = rig.reconciler.history()
    assert (incident["trigger"]["kind"], incident["outage_seconds_at_most"]) == ("unknown", None)
    assert unix_time(incident["lost_at"]) > before


def test_a_container_that_is_renamed_and_stopped_without_its_devices(rig):
    container = rig.docker.run(*GPU)
    start_daemon(rig, dry_run=True)
    reload(rig)
    rig.reconciler.history.wait_for("ongoing")
    rig.docker("rename", container.name, "renamed")
    rig.reconciler.history.wait_for("ongoing", of=["renamed"])
    container.remove()
    [incident] = rig.reconciler.history.wait_for("exited", of=["renamed"])
    assert (incident["restored_at"], incident["trigger"]["kind"]) == (None, "daemon-reload")


def test_needs_reconciler_is_what_a_reload_does_without_us(rig):
    def start_one_of_each():
        node = ("--device", "/dev/nvidia1")
        rig.sh("mkdir -p /dev/char; ln -sf ../nvidia3 /dev/char/195:3")
        return {
            "hook": rig.docker.run(*GPU),
            "device without its link": rig.docker.run(*node),
            "device with its link": rig.docker.run("--device", "/dev/nvidia3"),
            "hook and a rule for every device": rig.docker.run(*GPU, "--device-cgroup-rule", "a *:* rwm"),
        }

    def needs(report):
        return {kind: report.of(container)["needs_reconciler"] for kind, container in ours.items()}

    def status():
        return " ".join(rig.reconciler("status").stdout.split())

    ours = start_one_of_each()
    unprotected = needs(rig.reconciler.audit())
    daemon = start_daemon(rig, prevent=True)
    daemon.wait_for("containers_at_risk", 0)
    assert daemon.metric("containers_needing_reconciler") == 2
    assert "safe to uninstall no: 2 container(s)" in status()
    daemon.stop()
    assert needs(rig.reconciler.audit()) == unprotected

    twins = start_one_of_each()
    had = {container: container.allowed() for container in (*ours.values(), *twins.values())}
    reload(rig)
    assert {kind: twin.allowed() != had[twin] for kind, twin in twins.items()} == unprotected
    assert all(container.allowed() == had[container] for container in ours.values())

    for kind in unprotected:
        for container in (ours[kind], twins[kind]) if unprotected[kind] else ():
            container.remove()
    start_daemon(rig, prevent=True)
    assert "safe to uninstall yes" in status()
