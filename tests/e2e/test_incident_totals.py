"""The counters that say which container was hit."""

import pytest

from tests.rig import GPUS, devices_of, paused

from . import steps
from .steps import start_daemon

pytestmark = pytest.mark.kernel

INCIDENTS, OUTAGE = "container_incidents_total", "container_outage_seconds_total"
GPU_TIME = "container_lost_gpu_seconds_total"
HISTORY = "/var/lib/gpu-cgroup-reconciler"


def test_a_short_loss_names_its_container_whoever_repairs_it(rig):
    hit = rig.docker.run("--gpus", '"device=0,1"', name="hit")
    spared = rig.docker.run("--gpus=device=2", name="spared")
    daemon = start_daemon(rig)
    assert daemon.metric(INCIDENTS, container="hit", trigger="unit-change") == 0

    steps.set_property(rig, hit)
    daemon.wait_for(INCIDENTS, 1, container="hit", trigger="unit-change", namespace="", pod="")

    with paused(daemon):
        steps.set_property(rig, hit)
        assert rig.reconciler.once().of(hit)["state"] == "repaired"
    daemon.reload()  # it has seen nothing, and finds the incident at its next sweep
    daemon.wait_for(INCIDENTS, 2, container="hit")

    daemon.stop()
    steps.set_property(rig, hit)
    assert rig.reconciler.once().of(hit)["state"] == "repaired"
    daemon = start_daemon(rig)
    assert (daemon.metric(INCIDENTS, container="hit"), daemon.metric(INCIDENTS, container="spared")) == (3, 0)
    seconds = sum(incident["outage_seconds"] for incident in rig.reconciler.history("hit"))
    assert daemon.metric(OUTAGE, container="hit") == pytest.approx(seconds, abs=1e-5)
    assert daemon.metric(GPU_TIME, container="hit") == pytest.approx(2 * seconds, abs=1e-5)
    assert spared.allowed() == devices_of(GPUS[2])

    hit.remove()
    daemon.wait_for(INCIDENTS, None, container="hit")


def test_a_container_that_its_loss_ends_is_served_once_more(rig):
    container = rig.docker.run("--gpus=device=0", name="doomed")
    daemon = start_daemon(rig, dry_run=True)
    steps.reload(rig)
    rig.reconciler.history.wait_for("ongoing")
    container.remove()
    (incident,) = rig.reconciler.history.wait_for("exited")

    seen = []

    def has_the_whole_outage():
        page = {
            (s.name, s.labels.get("trigger")): s.value for s in daemon.samples() if "container" in s.labels
        }
        seen.extend([page[f"gpu_cgroup_{INCIDENTS}", "daemon-reload"]] if page else [])
        return page.get((f"gpu_cgroup_{OUTAGE}", "daemon-reload"), 0) > incident["outage_seconds"] - 1e-5

    daemon.wait_until(has_the_whole_outage, "the outage's length")
    assert set(seen) == {1}
    assert daemon.metric(INCIDENTS) is None


def test_incidents_are_counted_while_the_history_cannot_be_written(rig):
    rig.sh('mkdir -p "$1"; mount -t tmpfs -o ro tmpfs "$1"', HISTORY)
    rig.docker.run("--gpus=device=0")
    daemon = start_daemon(rig)
    steps.reload(rig)
    daemon.wait_for(INCIDENTS, 1)
    assert daemon.metric("source_up", source="history") == 0

    rig.run("mount", "-o", "remount,rw", HISTORY)
    steps.reload(rig)
    rig.reconciler.history.wait_for("repaired", "repaired")
    daemon.wait_for(INCIDENTS, 2)
    assert daemon.metric("incidents_total") == 2
