"""Real Helm and kubectl against a real API server."""

import base64
import tomllib

import pytest
import yaml

from tests import released
from tests.deploy.support import KUBERNETES
from tests.support.waiting import wait_until

from .chart import NAME, parse
from .tools import CHART
from .variants import VARIANTS, variant

KINDS = "daemonsets,configmaps,secrets,serviceaccounts,clusterroles,clusterrolebindings"
KINDS += ",podmonitors,prometheusrules"


def daemonset(cluster, namespace, name):
    return cluster.get(f"/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}")


def kinds_of(cluster, release):
    selector = f"--selector=app.kubernetes.io/instance={release}"
    names = cluster.kubectl("get", KINDS, "--all-namespaces", selector, "--output=name")
    return {name.partition("/")[0].partition(".")[0] for name in names.split()}


def rights(cluster, token, namespace):
    """Each (verb, API group, resource) that the token's owner may use there."""
    path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
    _, review = cluster.request("POST", path, {"spec": {"namespace": namespace}}, token)
    rules = review["status"]["resourceRules"]
    return {(v, g, r) for it in rules for v in it["verbs"] for g in it["apiGroups"] for r in it["resources"]}


@pytest.mark.parametrize("program", ["helm", "helm3"])
def test_install_upgrade_and_uninstall(cluster, program):
    namespace = release = f"life-{program}"

    def upgrade(setting):
        """Returns the pod's template, whose change is what replaces the pods."""
        cluster.helm("upgrade", release, CHART, "-n", namespace, f"--set={setting}", program=program)
        return daemonset(cluster, namespace, f"{release}-{NAME}")["spec"]["template"]

    notes = cluster.helm("install", release, CHART, "-n", namespace, "--create-namespace", program=program)
    assert f"kubectl -n {namespace} rollout status daemonset/{release}-{NAME}" in notes
    first = daemonset(cluster, namespace, f"{release}-{NAME}")["spec"]["template"]
    always = {"daemonset", "configmap", "secret", "serviceaccount"}
    role = {"clusterrole", "clusterrolebinding"}

    assert upgrade("podMonitor.enabled=true,prometheusRule.enabled=true,dashboard.enabled=true") == first
    assert kinds_of(cluster, release) == always | role | {"podmonitor", "prometheusrule"}

    changed = upgrade("config.sweep_interval=30")
    assert changed["spec"] == first["spec"] and changed != first
    stored = cluster.get(f"/api/v1/namespaces/{namespace}/configmaps/{release}-{NAME}")["data"]
    assert tomllib.loads(stored["reconciler.toml"])["sweep_interval"] == 30

    quiet = upgrade("events.enabled=false,securityContext.privileged=true")
    assert quiet["spec"]["automountServiceAccountToken"] is False
    assert kinds_of(cluster, release) == always

    assert upgrade("events.enabled=true") == first
    cluster.helm("uninstall", release, "-n", namespace, program=program)
    assert kinds_of(cluster, release) == set()


@pytest.mark.parametrize("program", ["helm", "helm3"])
def test_an_upgrade_from_the_released_chart_closes_the_port_and_later_ones_keep_the_token(
    cluster, program, tmp_path
):
    namespace = release = f"token-{program}"
    objects, name = f"/api/v1/namespaces/{namespace}", f"{release}-{NAME}"
    secret = f"{objects}/secrets/{name}-token"

    def upgrade(*flags):
        """Returns the token."""
        notes = cluster.helm("upgrade", release, CHART, "-n", namespace, *flags, program=program)
        token = base64.b64decode(cluster.get(secret)["data"]["token"]).decode()
        assert f"get secret {name}-token" in notes and token not in notes
        return token

    released.unpack(tmp_path, "deploy", released.LATEST)
    old = tmp_path / "deploy/helm" / NAME
    options = "-n", namespace, "--create-namespace", "--set=podMonitor.enabled=true"
    cluster.helm("install", release, old, *options, program=program)

    token = upgrade("--reuse-values")
    assert parse(cluster.get(f"{objects}/configmaps/{name}")["data"]["reconciler.toml"]).http.token_file
    monitor = cluster.get(f"/apis/monitoring.coreos.com/v1/namespaces/{namespace}/podmonitors/{name}")
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert endpoint["authorization"]["credentials"]["name"] == f"{name}-token"
    assert upgrade("--reuse-values", "--set=tls.existingSecret=serving") == token

    assert cluster.request("PATCH", secret, {"stringData": {"token": "rotated"}})[0] == 200
    assert upgrade() == "rotated"


@pytest.mark.parametrize("name", VARIANTS)
def test_the_server_accepts_the_variant(cluster, name):
    cluster.kubectl(
        "create", "--dry-run=server", "--validate=strict", "--filename=-", input=variant(name).text
    )


def test_the_service_account_can_write_events_and_nothing_else(cluster):
    cluster.helm("install", "rights", CHART, "-n", "rights", "--create-namespace")
    cluster.create_namespace("rights-tenant")
    ours, anybodys = cluster.token("rights", f"rights-{NAME}"), cluster.token("rights-tenant", "default")
    events = "/api/v1/namespaces/rights-tenant/events"
    event = {"metadata": {"name": "one"}, "involvedObject": {"namespace": "rights-tenant"}}
    wait_until(lambda: cluster.request("POST", events, event, ours)[0] == 201, "the role to take effect")
    assert cluster.request("PATCH", f"{events}/one", {"count": 2}, ours)[0] == 200
    assert cluster.request("GET", events, token=ours)[0] == 403

    for namespace in ("rights", "rights-tenant", "kube-system"):
        beyond_anybodys = rights(cluster, ours, namespace) - rights(cluster, anybodys, namespace)
        assert beyond_anybodys == {("create", "", "events"), ("patch", "", "events")}


def test_the_kustomization_applies_over_the_released_one_and_gives_the_charts_pod(cluster, tmp_path):
    released.unpack(tmp_path, "deploy/kubernetes")
    cluster.kubectl("apply", "--kustomize", tmp_path / "deploy/kubernetes")
    before = daemonset(cluster, NAME, NAME)
    cluster.kubectl("apply", "--kustomize", KUBERNETES)
    after = daemonset(cluster, NAME, NAME)
    assert after["metadata"]["uid"] == before["metadata"]["uid"]

    # Both go through the server, which fills in the defaults.
    chart = variant("no-events")
    create = ("create", "--dry-run=server", "--output=yaml", "--filename=-")
    wanted = yaml.safe_load(cluster.kubectl(*create, input=yaml.safe_dump(chart.only("DaemonSet"))))["spec"]
    generated = after["spec"]["template"]["spec"]["volumes"][0]["configMap"]
    stored = cluster.get(f"/api/v1/namespaces/{NAME}/configmaps/{generated['name']}")["data"]
    generated["name"] = NAME
    assert after["spec"]["template"]["spec"] == wanted["template"]["spec"]
    assert after["spec"]["updateStrategy"] == wanted["updateStrategy"]
    assert parse(stored["reconciler.toml"]) == chart.config
