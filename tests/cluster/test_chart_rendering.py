"""What the chart renders, and what it refuses."""

import json
import tomllib

import pytest
import yaml
from click.testing import CliRunner

import reconciler
from reconciler import config
from reconciler.cli import cli
from tests.deploy.support import CHECKOUT, MONITORING, need, run

from . import tools, variants
from .chart import NAME, Rendered, template
from .variants import EVERY_KEY, SITE, VARIANTS, variant

ALERTS = yaml.safe_load((MONITORING / "alerts.yml").read_text())


def mounts_by_path(name):
    return {mount["path"]: mount for mount in variant(name).host_mounts()}


def test_the_chart_has_the_products_version():
    chart = yaml.safe_load((tools.CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == reconciler.__version__


@pytest.mark.parametrize("name", VARIANTS)
def test_the_config_is_valid_and_fits_the_pod(name, tmp_path):
    rendered = variant(name)
    (tmp_path / "reconciler.toml").write_text(rendered.toml)
    checked = CliRunner().invoke(cli, ["check-config", f"--config={tmp_path}/reconciler.toml"])
    assert checked.exit_code == 0, checked.output

    loaded = rendered.config
    assert rendered.container["ports"] == [{"name": "metrics", "containerPort": loaded.address[1]}]
    writable = {mount["mountPath"] for mount in rendered.host_mounts() if not mount.get("readOnly")}
    assert writable == {loaded.paths.cgroup, loaded.paths.history}
    has_logs = loaded.paths.pod_logs in {mount["mountPath"] for mount in rendered.host_mounts()}
    assert has_logs == rendered.pod["automountServiceAccountToken"] == loaded.kubernetes.events
    assert rendered.container["securityContext"]["privileged"] == (name == "privileged")
    below_etc = [mount for mount in rendered.host_mounts() if mount["path"].startswith("/etc")]
    assert [(mount["path"], mount["type"]) for mount in below_etc] == [("/etc", "Directory")]


def test_every_config_key_can_be_set_and_arrives_unchanged():
    assert set(EVERY_KEY) == set(config.Config.model_fields)
    assert set(EVERY_KEY["paths"]) == set(config.Paths.model_fields)
    assert set(EVERY_KEY["kubernetes"]) == set(config.Kubernetes.model_fields)
    assert set(EVERY_KEY["http"]) == set(config.Http.model_fields)
    assert set(EVERY_KEY["cgroups"][0]) == set(config.CgroupRule.model_fields)
    assert tomllib.loads(variant("every-key").toml) == EVERY_KEY


def test_by_default_it_repairs_writes_events_and_defers_to_the_host():
    loaded = variant("default").config
    assert (loaded.dry_run, loaded.kubernetes.events, loaded.kubernetes.defer_to_host) == (False, True, True)
    assert variant("observe").config.dry_run


@pytest.mark.parametrize(
    "flags",
    [
        "dryRun=true,config.dry_run=false,events.enabled=false,config.kubernetes.events=true",
        "dryRun=false,config.dry_run=true,events.enabled=true,config.kubernetes.events=false",
    ],
)
def test_where_a_switch_and_its_config_key_differ_the_one_that_does_less_wins(flags):
    rendered = Rendered({}, f"--set={flags}")
    assert (rendered.config.dry_run, rendered.config.kubernetes.events) == (True, False)
    assert rendered.kinds == {"ServiceAccount", "ConfigMap", "Secret", "DaemonSet"}


def test_the_sites_values_reach_the_pod():
    site = variant("site")
    for key in ("imagePullSecrets", "tolerations", "affinity", "priorityClassName", "runtimeClassName"):
        assert site.pod[key] == SITE[key]
    assert site.pod["nodeSelector"] == {"kubernetes.io/os": "linux", "nvidia.com/gpu.present": "true"}
    assert site.container["image"] == "{repository}@{digest}".format(**SITE["image"])
    assert site.container["resources"]["limits"] == {"cpu": "1", "memory": "512Mi"}
    assert SITE["extraEnv"][0] in site.container["env"]
    assert {each["metadata"]["labels"]["team"] for each in site.objects} == {"gpu"}
    mounts, paths = mounts_by_path("site"), site.config.paths
    assert mounts["/mnt/history"]["mountPath"] == paths.history
    assert paths.checkpoint.startswith(mounts["/data/plugins"]["mountPath"])
    assert mounts["/var/lib/containers"]["mountPath"] == paths.on_host("/var/lib/containers")


@pytest.mark.parametrize(
    ("name", "more_paths", "more_kinds"),
    [
        ("openshift", {"/var/usrlocal"}, {"Role", "RoleBinding"}),
        ("gke", {variants.OPERATOR_ELSEWHERE}, {"ResourceQuota"}),
        ("microk8s", {"/var/snap/microk8s/common/run"}, set()),
        ("talos", set(), set()),
    ],
)
def test_a_platform_adds_only_what_it_needs(name, more_paths, more_kinds):
    assert mounts_by_path(name).keys() ^ mounts_by_path("default").keys() == more_paths
    assert variant(name).kinds ^ variant("default").kinds == more_kinds
    assert all(mounts_by_path(name)[path]["mountPath"] == f"/host{path}" for path in more_paths)


def test_it_can_ask_for_the_label_that_bottlerocket_lets_use_d_bus():
    rendered = variants.Rendered({"securityContext": {"seLinuxOptions": {"type": "super_t"}}})
    context = rendered.container["securityContext"]
    # containerd drops the label of a privileged container.
    assert (context["seLinuxOptions"], context["privileged"]) == ({"type": "super_t"}, False)


def test_the_daemon_is_told_of_a_driver_root_elsewhere():
    mount = mounts_by_path("gke")[variants.OPERATOR_ELSEWHERE]
    assert mount["mountPath"] == variant("gke").config.paths.driver_root
    assert mount["mountPropagation"] == "HostToContainer"


def test_a_driver_on_the_node_itself_needs_no_more_than_the_default():
    assert Rendered({"hostPaths": {"driverRoot": "/"}}).objects == variant("default").objects


def test_a_large_number_keeps_its_digits():
    big = {"build": 1_000_000}
    rendered = Rendered({"podLabels": big, "podAnnotations": big, "nodeSelector": big})
    metadata = rendered.template["metadata"]
    places = metadata["labels"], metadata["annotations"], rendered.pod["nodeSelector"]
    assert [place["build"] for place in places] == ["1000000"] * 3


def test_before_1_30_apparmor_is_an_annotation():
    old, annotation = variant("k3s-1.29"), "container.apparmor.security.beta.kubernetes.io/reconciler"
    assert old.template["metadata"]["annotations"][annotation] == "unconfined"
    assert "appArmorProfile" not in old.container["securityContext"]
    assert annotation not in variant("default").template["metadata"]["annotations"]


def test_the_podmonitor_finds_the_pod_and_names_the_job_whatever_the_release_is_called():
    site = variant("site")
    monitor = site.only("PodMonitor")["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    assert monitor["selector"]["matchLabels"].items() <= site.template["metadata"]["labels"].items()
    assert {"action": "replace", "targetLabel": "job", "replacement": NAME} in endpoint["relabelings"]
    assert (endpoint["port"], endpoint["honorLabels"]) == (site.container["ports"][0]["name"], True)


def endpoint_of(rendered):
    (endpoint,) = rendered.only("PodMonitor")["spec"]["podMetricsEndpoints"]
    return endpoint


def test_the_podmonitor_sends_the_token_that_the_pod_asks_for():
    for name, secret in {"monitoring": f"{NAME}-token", "site": "123"}.items():
        rendered, wanted = variant(name), {"name": secret, "key": "token"}
        assert rendered.secret_files() == {rendered.config.http.token_file: wanted}
        assert endpoint_of(rendered)["authorization"] == {"type": "Bearer", "credentials": wanted}
    assert variant("monitoring").only("Secret")["metadata"]["name"] == f"{NAME}-token"
    assert variant("monitoring").token != variant("default").token
    assert len(variant("default").token) > 40
    assert "Secret" not in variant("site").kinds


def test_one_value_opens_the_port():
    rendered = variant("open")
    assert (rendered.config.http, rendered.secret_files(), rendered.token) == (config.Http(), {}, None)
    assert not endpoint_of(rendered).keys() & {"authorization", "scheme", "tlsConfig"}


def test_tls_reaches_the_mounts_the_probes_and_the_podmonitor():
    rendered = variant("tls")
    files, endpoint = rendered.config.http, endpoint_of(rendered)
    assert rendered.secret_files() == {
        files.cert_file: {"name": "serving", "key": "tls.crt"},
        files.key_file: {"name": "serving", "key": "tls.key"},
        files.client_ca_file: {"name": "scraper", "key": "ca.crt"},
    }
    for name, scheme in {"tls": "HTTPS", "every-key": "HTTPS", "default": None}.items():
        probes = [it["httpGet"] for key, it in variant(name).container.items() if key.endswith("Probe")]
        assert [probe.get("scheme") for probe in probes] == [scheme] * 3
    trust = {"ca": {"secret": {"name": "serving", "key": "ca.crt"}}, "serverName": NAME}
    assert (endpoint["scheme"], endpoint["tlsConfig"]) == ("https", trust | variants.CLIENT)

    own = {"ca": {"configMap": {"name": "roots", "key": "ca.crt"}}, "serverName": "gpus.test"}
    values = {"tls": {"existingSecret": "serving"}, "podMonitor": {"enabled": True, "tlsConfig": own}}
    assert endpoint_of(Rendered(values))["tlsConfig"] == own


def test_alerts_can_be_left_out_and_linked_to_a_runbook(tmp_path):
    spec = variant("site").only("PrometheusRule")["spec"]
    rules, shipped = spec["groups"][0]["rules"], ALERTS["groups"][0]["rules"]
    assert {rule["alert"] for rule in shipped} - {rule["alert"] for rule in rules} == {"GpuCgroupCheckError"}
    assert all(rule["annotations"]["runbook_url"].startswith("file:///repo/docs/") for rule in rules)
    need("promtool", "prometheus")
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(spec))
    assert f"{len(rules)} rules found" in run("promtool", "check", "rules", tmp_path / "rules.yml")


@pytest.mark.parametrize("program", ["helm", "helm3"])
def test_the_packaged_chart_stands_alone_with_the_shipped_alerts_and_dashboard(program, tmp_path):
    tools.run(program, "lint", "--strict", tools.CHART, home=tmp_path)
    tools.run(program, "package", tools.CHART, f"--destination={tmp_path}", home=tmp_path)
    [package] = tmp_path.glob("*.tgz")
    rendered = Rendered(variants.MONITORING, chart=package, program=program)
    assert rendered.only("PrometheusRule")["spec"] == ALERTS
    assert json.loads(rendered.files[f"{NAME}.json"]) == json.loads(
        (MONITORING / "dashboard.json").read_text()
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_helm_3_renders_the_same(name):
    old = Rendered(*VARIANTS[name], program="helm3")
    assert old.objects == variant(name).objects


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("dryrun=true", ["dryrun", "not allowed"]),
        ("dryRun=maybe", ["dryRun", "boolean"]),
        ("platform=k3s", ["platform", "generic", "talos"]),
        ("image.repository=", ["image/repository"]),
        ("image.repository=reconciler:1", ["image/repository"]),
        ("config.sweep_intervall=5", ["sweep_intervall", "not allowed"]),
        ("config.sweep_interval=0", ["config/sweep_interval", "exclusiveMinimum"]),
        ("config.grant=all", ["config/grant", "exact", "major"]),
        ("config.exclude=one", ["config/exclude", "array"]),
        ("config.listen=127.0.0.1:19195", ["config.listen", "probes", "0.0.0.0:19195"]),
        ("config.listen=0.0.0.0:70000", ["config.listen", "port"]),
        ("config.cgroups[0].gpus=all", ["config/cgroups/0", "match"]),
        ("config.cgroups[0].match=/a,config.cgroups[0].gpus={first}", ["config/cgroups/0/gpus"]),
        ("config.cgroups[0].match=/sys/fs/cgroup/a", ["config.cgroups", "leave out"]),
        ("token.enable=false", ["token", "enable", "not allowed"]),
        ("tls.clientCASecret=ca", ["tls.existingSecret", "certificate and key"]),
        ("config.http.token_file=/token", ["config.http.token_file", "Leave it out"]),
        (
            "token.enabled=false,tls.existingSecret=a,tls.clientCASecret=a,podMonitor.enabled=true",
            ["podMonitor", "refuse", "keySecret"],
        ),
        ("hostPaths.history=history", ["hostPaths/history"]),
        ("serviceAccount.create=false", ["serviceAccount.name"]),
        ("securityContext.capabilities.add={SYS_ADMIN}", ["capabilities.add", "NET_ADMIN"]),
        ("rollingUpdate.maxSurge=1", ["rollingUpdate", "must be 0"]),
        ("rollingUpdate.maxUnavailable=0", ["rollingUpdate", "must be 0"]),
        ("extraEnv[0].name=A,extraEnv[0].value=1", ["extraEnv/0/value", "string"]),
        ("extraHostVolumes[0].name=dev,extraHostVolumes[0].hostPath=/opt", ['"dev" is taken']),
        ("extraHostVolumes[0].name=more,extraHostVolumes[0].hostPath=/etc", ["/etc is mounted already"]),
        ("securityContext.runAsUser=1000", ["securityContext/runAsUser", "0"]),
        (
            "prometheusRule.enabled=true,prometheusRule.disabled={Typo}",
            ["no alert Typo", "GpuCgroupDaemonDown"],
        ),
    ],
)
def test_a_bad_value_is_refused_by_name(setting, words):
    done = template({}, f"--set={setting}", check=False)
    assert done.returncode == 1
    assert [word for word in words if word not in done.stderr] == [], done.stderr


def test_every_value_is_documented():
    page = (CHECKOUT / "docs/kubernetes.md").read_text()
    values = yaml.safe_load((tools.CHART / "values.yaml").read_text())
    assert [name for name in values if f"`{name}" not in page] == []
