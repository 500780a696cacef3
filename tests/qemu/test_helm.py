"""The whole story on a real cluster, from `helm install` to `helm uninstall`, with AppArmor enforcing."""

import base64
import json

import pytest

import reconciler
from tests.cluster import tools
from tests.cluster.authority import Authority
from tests.cluster.monitoring import define_monitoring
from tests.cluster.variants import TLS
from tests.qemu import apparmor
from tests.qemu.cluster import NODE, one_node_cluster
from tests.qemu.container import Container
from tests.qemu.engines import SID_RUNC
from tests.qemu.image import NEW_RUNC
from tests.qemu.kubelet import container
from tests.qemu.machine import wait_for
from tests.qemu.prometheus import Prometheus
from tests.support import packages
from tests.support.crashes import assert_no_crash

# Not the chart's name, which the job label must not depend on.
RELEASE, NAMESPACE = "gpus", "monitoring"
NAME = f"{RELEASE}-gpu-cgroup-reconciler"
DAEMONSET = f"daemonset/{NAME}"
PROFILE = "cri-containerd.apparmor.d"
OWN = f"--namespace={NAMESPACE}"
VALUES = {
    "podMonitor": {"enabled": True},
    "prometheusRule": {"enabled": True},
    # The stand-in's /proc/driver/nvidia is a link into this directory.
    "extraVolumes": [{"name": "stand-in", "hostPath": {"path": "/opt/rig/proc"}}],
    "extraVolumeMounts": [{"name": "stand-in", "mountPath": "/opt/rig/proc", "readOnly": True}],
    # Emulation on a busy host is too slow for the default timeouts.
    "config": {"source_timeout": 60, "restart_grace": 5},
    "startupProbe": {"periodSeconds": 10, "timeoutSeconds": 60},
    "readinessProbe": {"timeoutSeconds": 60},
    "livenessProbe": {"timeoutSeconds": 60},
}


@pytest.fixture
def world(guests, cgroups, release, runc, tmp_path):
    """A cluster, its one node, and the program Prometheus."""
    guests.stop()
    # Whatever must be fetched is fetched before the network is left behind.
    tools.program("helm")
    prometheus = Prometheus.fetch()
    files = {"opt/rig/reconciler.tar": packages.artifact("image")}
    image = guests.image(release)
    with one_node_cluster(image, cgroups, tmp_path, files, runc, apparmor=True) as (cluster, node, _):
        define_monitoring(cluster)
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
    apparmor.assert_confined(running, PROFILE)
    return running, devices


def run_script(cluster, namespace, name, script, gpus=0, env=()):
    """A pod that runs the script once, with the node's busybox."""
    shell = {"command": ["/bin/busybox", "sh", "-c", script], "args": [], "env": env}
    shell["volumeMounts"] = [{"name": "busybox", "mountPath": "/bin/busybox", "readOnly": True}]
    spec = {
        "containers": [container(name, cpu="1", gpus=gpus) | shell],
        "volumes": [{"name": "busybox", "hostPath": {"path": "/bin/busybox"}}],
        "restartPolicy": "Never",
    }
    spec["containers"][0]["resources"]["requests"] = {"cpu": "10m"}
    cluster.create(f"/api/v1/namespaces/{namespace}/pods", {"metadata": {"name": name}, "spec": spec})
    cluster.kubectl(
        "wait", f"--namespace={namespace}", "--for=condition=Ready", f"pod/{name}", "--timeout=10m"
    )


def check_that_a_tenant_needs_the_token(cluster, daemon):
    """The pod `early` must be in the metrics."""
    cluster.kubectl("create", "namespace", "tenant")
    cluster.kubectl("wait", "--namespace=tenant", "--for=create", "serviceaccount/default", "--timeout=5m")
    run_script(cluster, "tenant", "curious", "exec busybox sleep 7200")
    address = cluster.get(f"/api/v1/namespaces/{NAMESPACE}/pods/{daemon}")["status"]["podIP"]

    def ask(route, token=None):
        header = ("--header", f"Authorization: Bearer {token}") if token else ()
        wget = ("/bin/busybox", "wget", "-qO-", *header, f"http://{address}:19195{route}")
        done = cluster.kubectl("exec", "--namespace=tenant", "curious", "--", *wget, check=False)
        return done.stdout + done.stderr

    assert ask("/healthz") == "ok\n"
    for answer in (ask("/metrics"), ask("/status"), ask("/metrics", "a-guess")):
        assert "401 Unauthorized" in answer and "early" not in answer
    secret = f"/api/v1/namespaces/{NAMESPACE}/secrets/{NAME}-token"
    assert cluster.request("GET", secret, token=cluster.token("tenant", "default"))[0] == 403
    token = base64.b64decode(cluster.get(secret)["data"]["token"]).decode()
    assert 'pod="early"' in ask("/metrics", token)

    assert cluster.request("PATCH", secret, {"stringData": {"token": token[::-1]}})[0] == 200
    # A change to the pod makes the kubelet look at its volumes sooner.
    cluster.kubectl(OWN, "annotate", "pod", daemon, "rotated=true")
    wait_for(lambda: 'pod="early"' in ask("/metrics", token[::-1]), "the new token")
    assert "401 Unauthorized" in ask("/metrics", token)


def check_cdi_readiness(cluster, node, daemon):
    """The pod can ask the node's containerd, but not its runc. Only 1.6 and 2.x are in these guests."""

    def ask():
        doctor = (OWN, "exec", daemon, "--", "reconciler", "doctor", "--output=json")
        cdi = json.loads(cluster.kubectl(*doctor, check=False).stdout)["cdi"]
        return cdi["ready"], {finding["code"]: finding["message"] for finding in cdi["blockers"]}

    version = node.run("containerd --version").split()[2]
    too_old = {"cdi-unsupported": f"containerd {version} does not support CDI"}
    blockers = too_old if version.startswith("1.6.") else {}
    assert ask() == (False if blockers else None, blockers)
    node.run("cd /dev/char; for n in ../nvidia*; do ln -sf $n $(stat -c %Hr:%Lr $n); done")
    assert ask() == (not blockers, blockers)
    return not blockers


def check_that_a_confined_job_is_ended(cluster, node, daemon, record):
    """Prevention must be off. The job ignores SIGTERM."""
    script = "while true </dev/nvidiactl; do busybox sleep 1; done; exec busybox sleep 3600"
    asks = {"name": "GPU_CGROUP_RECONCILER_RESTART", "value": "true"}
    run_script(cluster, "default", "job", script, gpus=1, env=[asks])
    explain = (OWN, "exec", daemon, "--", "reconciler", "explain", "default/job", "--output=json")
    assert [entry["state"] for entry in json.loads(cluster.kubectl(*explain))["containers"]] == ["ok"]

    own = node.run("pgrep -f 'reconciler.* run$'")
    record(f"the daemon's profile: {(profile := apparmor.profile_of(node.machine, own))}")
    assert profile in ("unconfined", "runc (unconfined)")
    node.run(f"kill -STOP {own}")
    node.reload_systemd()
    pid = wait_for(lambda: node.run("pgrep -f '^busybox sleep 3600' || true"), "the job to be refused")
    assert apparmor.profile_of(node.machine, pid) == f"{PROFILE} (enforce)"
    node.run(f"kill -CONT {own}")

    exit_code = "--for=jsonpath={.status.containerStatuses[0].state.terminated.exitCode}=137"
    cluster.kubectl("wait", exit_code, "pod/job", "--timeout=5m")
    history = cluster.kubectl(
        OWN, "exec", daemon, "--", "reconciler", "history", "default/job", "--output=json"
    )
    [process] = [each for incident in json.loads(history)["incidents"] for each in incident["processes"]]
    assert (process["pid"], process["container_pid"], process["command"]) == (int(pid), 1, "busybox")
    assert [each["signal"] for each in process["signals"]] == ["SIGTERM", "SIGKILL"]


def create_tls_secrets(cluster, folder):
    """Those that the values in TLS name."""
    for name, names in {"serving": [NAME], "scraper": []}.items():
        authority = Authority(folder / name)
        pair = authority.issue(name, names=names)
        files = {"ca.crt": authority.file, "tls.crt": pair.certificate, "tls.key": pair.key}
        secret = {
            "metadata": {"name": name},
            "stringData": {key: it.read_text() for key, it in files.items()},
        }
        cluster.create(f"/api/v1/namespaces/{NAMESPACE}/secrets", secret)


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
# As on Ubuntu 24.04, sid has a profile for its own runc, which a pod that asks for none inherits.
@pytest.mark.parametrize(("release", "runc"), [(12, NEW_RUNC), ("sid", SID_RUNC)])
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
    doctor = cluster.kubectl(OWN, "exec", first, "--", "reconciler", "doctor", "--output=json", check=False)
    assert [entry["state"] for entry in json.loads(doctor.stdout)["containers"]] == ["ok"]
    assert "Permission denied" not in doctor.stdout + doctor.stderr
    early.wait_until_prevented(early_devices)
    is_ready = check_cdi_readiness(cluster, node, first)
    check_that_a_tenant_needs_the_token(cluster, first)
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
    wait_for(lambda: prometheus.query(f"gpu_cgroup_cdi_ready == {is_ready:d}"), "the CDI gauge")
    history = cluster.kubectl(OWN, "exec", second, "--", "reconciler", "history", "--output=json")
    assert {incident["pod"] for incident in json.loads(history)["incidents"]} == {"early", "late"}
    check_that_a_confined_job_is_ended(cluster, node, second, record)
    assert_no_crash(cluster.kubectl(OWN, "logs", second))

    # With TLS and no token, the probes pass without a certificate, and Prometheus shows its own.
    create_tls_secrets(cluster, tmp_path)
    (tmp_path / "tls.json").write_text(json.dumps(TLS))
    third = roll_out(
        cluster, "upgrade", RELEASE, tools.CHART, "--reuse-values", f"--values={tmp_path}/tls.json"
    )
    prometheus.reload()
    wait_for(lambda: prometheus.query(f'up{{{target}, pod="{third}"}} == 1'), "a scrape over TLS")
    assert "early" in cluster.kubectl(OWN, "exec", third, "--", "reconciler", "status")
    assert_no_crash(cluster.kubectl(OWN, "logs", third))

    # What the defaults have protected stays protected without the daemon.
    roll_out(cluster, "rollback", RELEASE, "1")
    late.wait_until_prevented(late_devices)
    cluster.helm(OWN, "uninstall", RELEASE)
    wait_for(lambda: not cluster.get(f"/api/v1/namespaces/{NAMESPACE}/pods")["items"], "the daemon to go")
    node.reload_systemd()
    early.assert_has_only(early_devices)
    late.assert_has_only(late_devices)
    assert node.run("ls /var/lib/gpu-cgroup-reconciler/history.db")
    assert apparmor.denials(node.machine) == []
    record(f"dbus-daemon mediates: {apparmor.mediates_dbus(node.machine)}")
