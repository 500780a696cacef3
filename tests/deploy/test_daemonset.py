"""The image, run by Docker with what the chart asks for, repairs its neighbours."""

import json

import pytest

from tests.cluster import tools
from tests.cluster.beside import cluster_beside
from tests.cluster.variants import variant
from tests.rig import GPUS, Pod, devices_of, wait_until
from tests.support import packages

from .pod import DaemonPod
from .support import HISTORY, NAME, UNIT

pytestmark = pytest.mark.kernel


@pytest.fixture(scope="module")
def share():
    return {packages.built(): "/packages"}


def run_by_variable(rig, name, gpu):
    return rig.kubelet.run_cri(Pod(name), f"--env=NVIDIA_VISIBLE_DEVICES={gpu.uuid}")


def test_on_v2_it_repairs_and_protects_its_neighbours(boot, share):
    rig = boot(product=False, share=share)
    early, late = Pod("early", (GPUS[0],)), Pod("late", (GPUS[1],))
    rig.kubelet.allocate(early)
    damaged = rig.kubelet.run_cri(early)
    by_hook = run_by_variable(rig, "exporter", GPUS[2])
    rig.systemctl("daemon-reload")
    assert damaged.allowed() == by_hook.allowed() == set()

    daemon = DaemonPod(rig, variant("default")).start()
    wait_until(lambda: damaged.allowed() == devices_of(GPUS[0]), daemon.log)
    wait_until(lambda: by_hook.allowed() == devices_of(GPUS[2]), daemon.log)

    rig.kubelet.allocate(early, late)
    newcomer = rig.kubelet.run_cri(late)
    wait_until(lambda: f"/dev/char/{GPUS[1].number} rwm" in newcomer.unit_property("DeviceAllow"), daemon.log)
    daemon.wait_for("containers_at_risk", 0)

    assert "early" in daemon.exec("explain", "default/early")
    assert "early" in daemon.exec("status")
    assert 'pod="early"' in daemon.scrape()
    assert (daemon.get("/metrics"), daemon.get("/status")) == (None, None)
    abilities = json.loads(daemon.exec("status", "--output=json"))["daemon"]
    assert (abilities["no_observer_because"], abilities["no_restarts_because"]) == (None, None)
    daemon.wait_for('source_up{source="kubernetes"}', 0)
    samples = daemon.samples()
    assert daemon.metric("containers") == 3, "the daemon's own container must not count as a GPU container"
    down = {s.labels["source"] for s in samples if s.name == "gpu_cgroup_source_up" and not s.value}
    assert down == {"kubernetes"}
    limit = int(variant("default").container["resources"]["limits"]["memory"].removesuffix("Mi")) << 20
    [resident] = (s.value for s in samples if s.name == "process_resident_memory_bytes")
    assert resident < limit / 2

    assert daemon.delete() == 0
    rig.systemctl("daemon-reload")
    assert (damaged.allowed(), newcomer.allowed()) == (devices_of(GPUS[0]), devices_of(GPUS[1]))

    incidents = json.loads(daemon.run_another("history", "--output=json"))["incidents"]
    assert {"early", "exporter"} <= {incident["pod"] for incident in incidents}
    # The kubelet makes the directory with mode 0755.
    as_nobody = ("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups")
    assert "Permission denied" in rig.run(*as_nobody, "wc", f"{HISTORY}/history.db", check=False).stderr


def test_it_writes_events_with_its_service_account(boot, share, tmp_path):
    rig = boot(product=False, share=share)
    rendered = variant("default")
    with cluster_beside(rig, tmp_path) as cluster:
        cluster.helm("install", NAME, tools.CHART, f"--namespace={NAME}", "--create-namespace")
        cluster.create_namespace("ml")
        pod = Pod("train", GPUS[:1], "ml")
        rig.kubelet.allocate(pod)
        rig.kubelet.run_cri(pod)
        rig.systemctl("daemon-reload")
        daemon = DaemonPod(rig, rendered, cluster, cluster.token(NAME, NAME)).start()
        wait_until(lambda: len(cluster.get("/api/v1/namespaces/ml/events")["items"]) == 2, daemon.log)


@pytest.mark.cgroup_v1
def test_it_needs_no_systemd_and_no_writable_etc_and_sees_the_toolkits_config_appear(boot, share):
    rig = boot(1, runc="rc93", product=False, share=share)
    pod = Pod("train", (GPUS[0],))
    rig.kubelet.allocate(pod)
    neighbour = rig.kubelet.run_dockershim(pod)
    rig.docker("update", "--cpu-shares=512", neighbour.id)
    assert neighbour.allowed() == set()
    rig.sh("mount --bind -o ro /etc /etc")
    assert not list(rig.path("/etc").glob("nvidia*"))

    daemon = DaemonPod(rig, variant("no-events")).start()
    wait_until(lambda: neighbour.allowed() == devices_of(GPUS[0]), daemon.log)
    rig.docker("update", "--cpu-shares=256", neighbour.id)
    daemon.wait_for_repairs(2)
    assert neighbour.allowed() == devices_of(GPUS[0])
    assert {s.value for s in daemon.samples() if s.name == "gpu_cgroup_source_up"} == {1}

    # Under no-cgroups the hook mounts the nodes and grants nothing. A pod blind to that would grant them.
    rig.sh("mount -o remount,bind,rw /etc")
    rig.toolkit.configure(no_cgroups=True)
    ungranted = run_by_variable(rig, "ungranted", GPUS[1])
    assert "no-cgroups" in daemon.exec("explain", ungranted.id)
    daemon.exec("once")
    assert ungranted.allowed() == set()


def test_it_stands_by_while_the_hosts_service_runs(boot, share):
    rig = boot(share=share)
    rig.reconciler.configure(prevent=False)
    assert rig.reconciler("install-unit").returncode == 0
    rig.systemctl("start", UNIT)
    pod = Pod("train", (GPUS[0],))
    rig.kubelet.allocate(pod)
    neighbour = rig.kubelet.run_cri(pod)
    daemon = DaemonPod(rig, variant("default")).start()
    daemon.wait_for("standby", 1)
    assert json.loads(daemon.exec("status", "--output=json"))["daemon"]["runs_in"] == "host"

    # The pod would prevent the loss, so a repair by the host's service also shows that the pod kept still.
    rig.systemctl("daemon-reload")
    rig.reconciler.wait_for_repairs(1)
    neighbour.wait_for_access(devices_of(GPUS[0]))
    assert (daemon.repairs(), neighbour.unit_devices() & devices_of(GPUS[0])) == (0, set())

    rig.systemctl("stop", UNIT)
    rig.systemctl("daemon-reload")
    daemon.wait_for("standby", 0)
    neighbour.wait_for_access(devices_of(GPUS[0]))
    neighbour.wait_for_prevention(devices_of(GPUS[0]))

    rig.systemctl("start", UNIT)
    daemon.wait_for("standby", 1)
