"""What Prometheus and the log see."""

import pytest

from tests.rig import GPUS, Pod, devices_of, wait_until

from .steps import see_daemon_repair, start_daemon, wait_for_metric

pytestmark = pytest.mark.kernel


def test_routes_are_read_only_and_on_loopback(rig):
    start_daemon(rig)
    get = rig.reconciler.request
    assert [get(route)[0] for route in ("/metrics", "/healthz", "/readyz", "/other")] == [200, 200, 200, 404]
    assert get("/metrics", method="POST")[0] >= 400
    listening = [
        line.split()[3] for line in rig.sh("ss --no-header --listening --tcp --numeric").splitlines()
    ]
    assert listening == ["127.0.0.1:19195"]


def test_a_repair_shows_in_the_metrics_and_the_log(rig):
    pod = Pod("train", GPUS[:1], namespace="research")
    rig.kubelet.allocate(pod)
    container = rig.kubelet.run_dockershim(pod)
    daemon = start_daemon(rig)
    metric = rig.reconciler.metric
    labels = {"namespace": "research", "pod": "train", "container": "main"}

    assert metric("drift_total") == metric("repair_duration_seconds_count") == 0
    assert metric("repairs_total", result="repaired") == metric("repairs_total", result="failed") == 0
    assert metric("build_info") == metric("containers", state="ok") == 1
    assert metric("last_sweep_timestamp_seconds") > 0
    assert metric("gpus") == len(GPUS)
    for source in ("driver", "cgroups", "checkpoint", "docker", "inotify"):
        assert metric("source_up", source=source) == 1, source
    logged = len(daemon.log)

    see_daemon_repair(rig, daemon, container, devices_of(GPUS[0]))

    wait_for_metric(rig, "repairs_total", 1, result="repaired")
    assert metric("drift_total") == metric("repair_duration_seconds_count") == 1
    assert metric("container_missing_devices", **labels) == 0
    assert not [s for s in rig.reconciler.samples() if container.id[:12] in str(s.labels)]
    lines = wait_until(lambda: [x for x in daemon.log[logged:].splitlines() if "repaired" in x], "a log line")
    assert len(lines) == 1
    for word in ("research", "train", "main", GPUS[0].number, "checkpoint"):
        assert word in lines[0]

    container.remove()
    wait_for_metric(rig, "container_missing_devices", None, **labels)
    assert metric("containers") == 0
    assert metric("repairs_total", result="repaired") == 1


def test_a_node_without_a_driver_is_normal_and_the_driver_may_come_later(boot):
    rig = boot(driver=False)
    report = rig.reconciler.once()
    assert (report.status, report.containers) == (0, [])
    assert "no-driver" in report.codes()

    daemon = start_daemon(rig, sweep_interval=1)
    rig.load_driver()
    container = rig.docker.run("--gpus=device=2")
    see_daemon_repair(rig, daemon, container, devices_of(GPUS[2]))
