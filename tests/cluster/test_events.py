"""Events, as a real API server takes them from a daemon that has the chart's role and no more."""

import base64
import json
import re
import time
from pathlib import Path

import pytest

from tests.patches import timing
from tests.support.daemon import paused
from tests.support.waiting import wait_until
from tests.workbench.bench import Bench
from tests.workbench.files import with_companions

from . import tools
from .authority import Authority
from .node import LOST, RESTORED, Node

pytestmark = pytest.mark.cgroup_v2

ACCOUNT = "gpu-cgroup-reconciler-events"  # also the release's name, and its namespace's
BINDING = f"/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/{ACCOUNT}"
HEALTH = 'source_up{source="kubernetes"}'
GAP = 0.05  # a loss that comes sooner after a repair counts as a fight


@pytest.fixture(scope="module")
def chart(shared_cluster):
    shared_cluster.helm("install", ACCOUNT, tools.CHART, f"--namespace={ACCOUNT}", "--create-namespace")
    yield
    shared_cluster.helm("uninstall", ACCOUNT, f"--namespace={ACCOUNT}")


@pytest.fixture
def node(cluster, chart):
    with Bench(2) as bench:
        yield Node(bench, cluster, cluster.kubeconfig_for("daemon", token=cluster.token(ACCOUNT, ACCOUNT)))


def lose(container, daemon):
    repairs = daemon.repairs()
    time.sleep(GAP)
    container.wipe()
    daemon.wait_for_repairs(repairs + 1)


def edit_kubeconfig(node, *, cluster=None, user=None):
    config = json.loads(node.kubeconfig.read_text())
    config["clusters"][0]["cluster"] = {"server": node.cluster.url} | (
        config["clusters"][0]["cluster"] if cluster is None else cluster
    )
    config["users"][0]["user"] = user or config["users"][0]["user"]
    draft = node.kubeconfig.with_suffix(".new")
    draft.write_text(json.dumps(config))
    draft.replace(node.kubeconfig)


def test_kubectl_describe_tells_of_the_loss_its_length_and_the_process_to_restart(node):
    container, _ = node.pod("train", slices=True), node.pod("neighbour", 1)
    not_a_pod = node.bench.healthy(2)
    node.configure(dry_run=True, observer=False)
    daemon = node.bench.daemon()
    daemon.wait_for(HEALTH, 1)
    container.wipe()
    not_a_pod.wipe()
    [lost] = node.wait_for(LOST)
    assert (lost["type"], lost["involvedObject"]["uid"]) == ("Warning", container.uid)
    assert "in dry-run mode" in lost["message"]

    program = node.bench.root / "\x1b[2J\n.py"
    program.symlink_to("/bin/sleep")
    process = node.bench.processes.start(container, program=program)
    node.configure()
    daemon.reload()
    [restored] = node.wait_for(RESTORED)
    assert restored["type"] == "Normal"
    assert re.match(
        r"Container main has its GPUs again after [\d.]+ m?s\. Access was lost for", restored["message"]
    )
    assert restored["message"].endswith(rf"without a GPU: \x1b[2J\n.py (PID {process.pid} in the container).")

    described = node.cluster.kubectl("describe", "pod", "train", f"--namespace={node.namespace}")
    assert re.search(rf"Warning +{LOST} .*gpu-cgroup-reconciler.*\n +Normal +{RESTORED} ", described)
    daemon.wait_for("events_total", 2, result="written")
    assert len(node.events()) == 2


def test_a_pod_is_told_of_its_refused_process_and_of_each_signal(node):
    container = node.pod("train", annotations={"gpu-cgroup-reconciler/restart": "true"})
    job = node.bench.processes.job(container, "stubborn")
    node.configure(restart_grace=0.1)
    with paused(node.bench.daemon(patch=timing.processes_polled_every(0.1))):
        container.wipe()
        assert job.open() == "refused"
    named = f"python (PID {job.pid} in the container)."
    assert node.wait_for(RESTORED)[0]["message"].endswith(f"which were refused a GPU: {named}")
    for reason, name in (("GPUProcessTerminated", "SIGTERM"), ("GPUProcessKilled", "SIGKILL")):
        [event] = node.wait_for(reason)
        assert event["type"] == "Warning" and event["message"].endswith(f"{name} was sent to {named}")


def test_repeats_are_folded_and_an_event_that_has_expired_is_made_again(node):
    container, daemon = node.pod("train"), node.bench.daemon()
    lose(container, daemon)
    [first] = node.wait_for(RESTORED)
    assert first["message"].endswith("No process was found that needs a restart.")
    path = f"/api/v1/namespaces/{node.namespace}/events/{first['metadata']['name']}"
    assert node.cluster.request("DELETE", path)[0] == 200

    for _ in range(29):
        lose(container, daemon)
    [_], [restored] = node.wait_for(LOST, 30), node.wait_for(RESTORED, 30)
    assert restored["message"].startswith("(combined from similar events): ")
    assert restored["firstTimestamp"] == first["firstTimestamp"] < restored["lastTimestamp"]
    assert daemon.metric("events_total", result="written") < 60


def test_a_tenant_cannot_put_an_event_on_another_pod(node):
    victim = node.pod("victim", 1)
    other = f"{node.namespace}-b"
    node.cluster.create_namespace(other)
    in_full = {"uid": victim.uid, "name": "victim", "namespace": node.namespace}
    claims = [
        in_full,
        {"name": "victim", "namespace": node.namespace},
        in_full | {"uid": ""},
        {"namespace": f"{other}/../{node.namespace}"},
    ]
    forgers = [node.pod(f"forger-{n}", namespace=other, claims=claim) for n, claim in enumerate(claims)]
    honest, daemon = node.pod("honest", namespace=other), node.bench.daemon()
    for container in (*forgers, honest):
        lose(container, daemon)
    wait_until(lambda: node.events(RESTORED, other), "the honest pod's Event")
    wait_until(lambda: "has no pod with that name and UID" in daemon.log, "a forged Event to be dropped")
    assert {event["involvedObject"]["name"] for event in node.events(namespace=other)} == {"honest"}
    assert node.events() == []


def test_an_api_server_that_hangs_or_is_down_holds_up_only_the_events(node):
    container = node.pod("train")
    node.configure(source_timeout=0.5)
    daemon = node.bench.daemon()
    daemon.wait_for(HEALTH, 1)
    node.cluster.pause()
    lose(container, daemon)
    daemon.wait_for(HEALTH, 0)
    assert "cannot reach the API server" in daemon.log
    lose(container, daemon)
    node.cluster.stop()
    lose(container, daemon)
    node.bench.history.wait_for(*["repaired"] * 3)
    assert (container.allowed(), daemon.get("/readyz")) == (with_companions(0), "ok\n")

    with paused(daemon):  # its waits would grow while the server starts
        node.cluster.start()
    node.wait_for(RESTORED, 3)
    daemon.wait_for(HEALTH, 1)


def test_a_repair_does_not_wait_for_a_request_that_hangs(node):
    container = node.pod("train")
    node.configure(source_timeout=3600)
    node.cluster.pause()
    daemon = node.bench.daemon()
    for _ in range(3):
        lose(container, daemon)
    assert (daemon.metric(HEALTH), daemon.stop()) == (None, 0)


def test_a_missing_role_shows_before_any_loss_and_the_events_wait_for_it(node):
    subjects = node.cluster.get(BINDING)["subjects"]
    node.cluster.request("PATCH", BINDING, {"subjects": []})
    try:
        container, daemon = node.pod("train"), node.bench.daemon()
        daemon.wait_for(HEALTH, 0)
        assert "may not create events" in daemon.log
        lose(container, daemon)
        wait_until(lambda: "answers 403" in node.bench.cli("status").stdout, "the refusal in the report")
    finally:
        node.cluster.request("PATCH", BINDING, {"subjects": subjects})
    daemon.reload()
    node.wait_for(RESTORED)
    daemon.wait_for(HEALTH, 1)


def test_a_namespace_that_takes_no_events_does_not_hold_up_another(node):
    closing = f"{node.namespace}-b"
    node.cluster.create_namespace(closing)
    leaving, staying = node.pod("leaving", namespace=closing), node.pod("staying", 1)
    node.cluster.request("DELETE", f"/api/v1/namespaces/{closing}")
    daemon = node.bench.daemon()
    lose(leaving, daemon)
    lose(staying, daemon)
    node.wait_for(RESTORED)
    daemon.wait_for("events_total", 2, result="dropped")
    assert "is being terminated" in daemon.log
    assert "source kubernetes is down" not in daemon.log


def test_in_a_pod_it_follows_the_rotation_of_its_token(node, monkeypatch):
    cluster, mounted = node.cluster, node.bench.root / "serviceaccount"
    mounted.mkdir()
    (mounted / "ca.crt").write_bytes(cluster.ca_file.read_bytes())
    (mounted / "token").write_text(cluster.token(ACCOUNT, ACCOUNT))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", cluster.address)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    monkeypatch.setenv("NODE_NAME", "gpu-7")
    place, command = "/var/run/secrets/kubernetes.io", node.bench.command
    script = f'mount -t tmpfs none /var/run; mkdir -p {place}; ln -s "$0" {place}; exec "$@"'

    def as_in_a_pod(*arguments, **options):
        return ["unshare", "--mount", "sh", "-ec", script, mounted, *command(*arguments, **options)]

    monkeypatch.setattr(node.bench, "command", as_in_a_pod)
    node.configure(in_cluster=True)
    container, daemon = node.pod("train"), node.bench.daemon()
    daemon.wait_for(HEALTH, 1)

    (mounted / "token").write_text("expired")
    lose(container, daemon)
    daemon.wait_for(HEALTH, 0)
    assert "answers 401" in daemon.log
    (mounted / "token").write_text(cluster.token(ACCOUNT, ACCOUNT))
    [event] = node.wait_for(RESTORED)
    assert event["source"] == {"component": "gpu-cgroup-reconciler", "host": "gpu-7"}


def test_each_kind_of_kubeconfig_works_and_each_untrusted_server_is_refused(node, tmp_path):
    cluster, folder = node.cluster, node.kubeconfig.parent
    trusted, token = {"certificate-authority": str(cluster.ca_file)}, cluster.token(ACCOUNT, ACCOUNT)
    kubelet = cluster.certificate("system:node:gpu-7", "system:nodes")
    (folder / "kubelet.pem").write_text(kubelet.certificate.read_text() + kubelet.key.read_text())
    (folder / "token").write_text(f"{token}\n")

    def encoded(file):
        return base64.b64encode(file.read_bytes()).decode()

    def issuing(**status):
        return {
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": "printenv",
            "args": ["ISSUED"],
            "env": [{"name": "ISSUED", "value": json.dumps({"status": status})}],
        }

    pair = {
        "clientCertificateData": kubelet.certificate.read_text(),
        "clientKeyData": kubelet.key.read_text(),
    }
    inline = {
        "client-certificate-data": encoded(kubelet.certificate),
        "client-key-data": encoded(kubelet.key),
    }
    stranger = {"certificate-authority": str(Authority(tmp_path / "stranger").file)}
    # Each user that works is followed by a server that must not be trusted.
    steps = [
        (
            {"client-certificate": "kubelet.pem", "client-key": "kubelet.pem"},
            stranger,
            "certificate verify failed",
        ),
        (inline, trusted | {"tls-server-name": "another.invalid"}, "Hostname mismatch"),
        ({"tokenFile": "token"}, {"insecure-skip-tls-verify": True}, "TLS is always verified"),
        ({"exec": issuing(token=token)}, {}, "certificate verify failed"),
        ({"exec": issuing(**pair)}, stranger, "certificate verify failed"),
    ]
    container, daemon = node.pod("train"), node.bench.daemon()
    for count, (user, untrusted, complaint) in enumerate(steps, 1):
        edit_kubeconfig(node, cluster=untrusted, user=user)
        before = daemon.log.count(complaint)
        lose(container, daemon)
        daemon.wait_for(HEALTH, 0)
        assert daemon.log.count(complaint) == before + 1
        edit_kubeconfig(node, cluster={"certificate-authority-data": encoded(cluster.ca_file)})
        daemon.reload()
        node.wait_for(RESTORED, count)
        daemon.wait_for(HEALTH, 1)
    assert token not in daemon.log


def test_the_nodes_own_authorities_count(node, monkeypatch):
    edit_kubeconfig(node, cluster={})
    monkeypatch.setenv("SSL_CERT_FILE", str(node.cluster.ca_file))
    node.bench.daemon().wait_for(HEALTH, 1)


def test_a_reload_turns_events_on_and_off_and_the_daemon_never_loads_the_client(node):
    node.configure(events=False)
    container, daemon = node.pod("train"), node.bench.daemon()
    lose(container, daemon)
    daemon.wait_for("incidents_total", 1)
    assert (daemon.metric(HEALTH), node.events()) == (None, [])

    node.configure()
    daemon.reload()
    lose(container, daemon)
    node.wait_for(RESTORED)
    assert not re.search("msgspec|yaml", Path(f"/proc/{daemon.process.pid}/maps").read_text())
    node.configure(events=False)
    daemon.reload()
    daemon.wait_for(HEALTH, None)
