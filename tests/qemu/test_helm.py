"""The whole story on a real cluster, from `helm install` to `helm uninstall`."""

import json

import pytest

import reconciler
from tests.cluster import tools
from tests.cluster.monitoring import define_monitoring
from tests.qemu.cluster import NODE, one_node_cluster
from tests.qemu.container import Container
from tests.qemu.kubelet import container
from tests.qemu.machine import wait_for
from tests.qemu.prometheus import Prometheus
from tests.support import packages
from tests.support.crashes import assert_no_crash

# Not the chart's name, which the job label must not depend on.
RELEASE, NAMESPACE = "gpus", "monitoring"
DAEMONSET = f"daemonset/{RELEASE}-gpu-cgroup-reconciler"
OWN = f"--namespace={NAMESPACE}"
VALUES = {
    "podMonitor": {"enabled": True},
    "prometheusRule": {"enabled": True},
    # The stand-in's /proc/driver/nvidia is a link into this directory.
    "extraVolumes": [{"name": "stand-in", "hostPath": {"path": "/opt/rig/proc"}}],
    "extraVolumeMounts": [{"name": "stand-in", "mountPath": "/opt/rig/proc", "readOnly": True}],
    # Emulation on a busy host is too slow for the default timeouts.
    "config": {"source_timeout": 60},
    "startupProbe": {"periodSeconds": 10, "timeoutSeconds": 60},
    "readinessProbe": {"timeoutSeconds": 60},
    "livenessProbe": {"timeoutSeconds": 60},
}


@pytest.fixture
def world(guests, cgroups, tmp_path):
    """A cluster, its one node, and the program Prometheus."""
    guests.stop()
    # Whatever must be fetched is fetched before the network is left behind.
    tools.program("helm")
    prometheus = Prometheus.fetch()
    files = {"opt/rig/reconciler.tar": packages.artifact("image")}
    with one_node_cluster(guests.image(), cgroups, tmp_path, files) as (cluster, node, _):
        define_monitoring(cluster)
        node.run("ctr -n k8s.io images import /opt/rig/reconciler.tar")
        yield cluster, node, prometheus
        # pytest shows this only for a failure.
        print(cluster.kubectl(OWN, "logs", DAEMONSET, check=False).stdout)


def run_pod(cluster, node, name):
    """A pod with one GPU, and the devices that it should have."""
    spec = {"containers": [container(name, gpus=1)]}
    cluster.create("/api/v1/namespaces/default/pods", {"metadata": {"name": name}, "spec": spec})
    cluster.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=10m")
    running = Container(node.machine, name)
    devices = node.driver.devices_of(running.requested_gpu())
    running.wait_until_has_only(devices)
    return running, devices


def roll_out(cluster, *helm_arguments):
    """Returns the name of the daemon's pod."""
    cluster.helm(OWN, *helm_arguments)
    cluster.kubectl(OWN, "rollout", "status", DAEMONSET, "--timeout=10m")
    [pod] = cluster.get(f"/api/v1/namespaces/{NAMESPACE}/pods")["items"]
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
    return pod["metadata"]["name"]


def events_of(cluster, pod):
    """Our lines in `kubectl describe pod`, once it shows both reasons."""

    def lines():
        text = cluster.kubectl("describe", "pod", pod)
        has_both = "GPUAccessLost" in text and "GPUAccessRestored" in text
        return has_both and [" ".join(line.split()) for line in text.splitlines() if "GPUAccess" in line]

    return wait_for(lines, f"the Events of {pod}", 120)


@pytest.mark.own_boot
@pytest.mark.parametrize("cgroups", ["v2"])
def test_from_install_to_uninstall(world, record, tmp_path):
    cluster, node, prometheus_program = world
    early, early_devices = run_pod(cluster, node, "early")
    node.reload_systemd()
    early.wait_until_has_only(set())
    etc_before = node.run("find /etc | sort")

    # The defaults repair the damage that is already there.
    (tmp_path / "values.json").write_text(json.dumps(VALUES))
    install = ("install", RELEASE, tools.CHART, "--create-namespace", f"--values={tmp_path}/values.json")
    first = roll_out(cluster, *install)
    early.wait_until_has_only(early_devices)
    for line in events_of(cluster, "early"):
        record(line)
    assert node.run("find /etc | sort") == etc_before
    report = json.loads(cluster.kubectl(OWN, "exec", first, "--", "reconciler", "status", "--output=json"))
    assert report["daemon"]["version"] == reconciler.__version__
    assert_no_crash(cluster.kubectl(OWN, "logs", first))

    # Without prevention a reload does harm while the daemon runs. The changed config replaces the pod.
    upgrade = ("upgrade", RELEASE, tools.CHART, "--reuse-values", "--set=config.prevent=false")
    second = roll_out(cluster, *upgrade)
    assert second != first
    prometheus = Prometheus(cluster, prometheus_program, NAMESPACE)
    late, late_devices = run_pod(cluster, node, "late")
    target = f'job="gpu-cgroup-reconciler", instance="{NODE}"'
    wait_for(
        lambda: prometheus.query(f"sum(gpu_cgroup_containers{{{target}}}) == 2"), "a scrape of both pods"
    )
    node.reload_systemd()
    late.wait_until_has_only(late_devices)
    lines = events_of(cluster, "late")
    assert any("daemon-reload" in line for line in lines), lines
    for line in lines:
        record(line)

    reloads = f'gpu_cgroup_incidents_total{{{target}, trigger="daemon-reload"}} > 0'
    wait_for(lambda: prometheus.query(reloads), "Prometheus to count the incident")
    assert {"kubernetes", "systemd"} <= {it["source"] for it in prometheus.query("gpu_cgroup_source_up == 1")}
    assert prometheus.query("gpu_cgroup_source_up == 0") == []
    history = cluster.kubectl(OWN, "exec", second, "--", "reconciler", "history", "--output=json")
    assert {incident["pod"] for incident in json.loads(history)["incidents"]} == {"early", "late"}
    assert_no_crash(cluster.kubectl(OWN, "logs", second))

    # What the defaults have protected stays protected without the daemon.
    roll_out(cluster, "rollback", RELEASE)
    late.wait_until_prevented(late_devices)
    cluster.helm(OWN, "uninstall", RELEASE)
    wait_for(lambda: not cluster.get(f"/api/v1/namespaces/{NAMESPACE}/pods")["items"], "the daemon to go")
    node.reload_systemd()
    early.assert_has_only(early_devices)
    late.assert_has_only(late_devices)
    assert node.run("ls /var/lib/gpu-cgroup-reconciler/history.db")
