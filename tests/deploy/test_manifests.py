"""The Kubernetes files agree with each other and with the product."""

import sys
import tomllib

import yaml

import reconciler
from reconciler.config import Paths, load

from .support import CHECKOUT, KUBERNETES, MONITORING, run

KUSTOMIZATION = yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())
TEMPLATE = yaml.safe_load((KUBERNETES / "daemonset.yaml").read_text())["spec"]["template"]
(CONTAINER,) = TEMPLATE["spec"]["containers"]


def test_the_kustomization_lists_every_file_and_this_version():
    (generator,) = KUSTOMIZATION["configMapGenerator"]
    listed = {"kustomization.yaml", *KUSTOMIZATION["resources"], *generator["files"]}
    assert listed == {path.name for path in KUBERNETES.iterdir()}
    assert KUSTOMIZATION["images"] == [{"name": CONTAINER["image"], "newTag": reconciler.__version__}]


def test_the_config_is_valid_and_listens_on_the_declared_port():
    config = KUBERNETES / "reconciler.toml"
    run(sys.executable, "-m", "reconciler", "check-config", "--config", config, cwd=CHECKOUT)
    (port,) = CONTAINER["ports"]
    assert tomllib.loads(config.read_text())["listen"].endswith(f":{port['containerPort']}")


def test_the_pod_has_no_capability_that_the_unit_lacks_and_can_write_only_cgroups_and_its_history():
    unit = (CHECKOUT / "systemd/gpu-cgroup-reconciler.service").read_text()
    allowed = unit.partition("\nCapabilityBoundingSet=")[2].partition("\n")[0].split()
    context = CONTAINER["securityContext"]
    assert (context["privileged"], context["capabilities"]["drop"]) == (False, ["ALL"])
    assert {f"CAP_{name}" for name in context["capabilities"]["add"]} <= set(allowed)
    assert [m["name"] for m in CONTAINER["volumeMounts"] if not m.get("readOnly")] == ["cgroup", "history"]


def test_the_history_is_where_the_nodes_own_command_looks_for_it():
    (mount,) = (m for m in CONTAINER["volumeMounts"] if m["name"] == "history")
    (volume,) = (v for v in TEMPLATE["spec"]["volumes"] if v["name"] == "history")
    assert mount["mountPath"] == load(str(KUBERNETES / "reconciler.toml")).paths.history
    assert volume["hostPath"] == {"path": Paths().history, "type": "DirectoryOrCreate"}


def test_the_podmonitor_finds_the_pod_and_labels_it_as_the_scrape_config_does():
    monitor = yaml.safe_load((MONITORING / "podmonitor.yaml").read_text())
    (job,) = yaml.safe_load((MONITORING / "prometheus.yml").read_text())["scrape_configs"]
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    labels = TEMPLATE["metadata"]["labels"]
    assert monitor["metadata"]["namespace"] == KUSTOMIZATION["namespace"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= labels.items()
    assert endpoint["port"] in [port["name"] for port in CONTAINER["ports"]]
    assert labels[monitor["spec"]["jobLabel"]] == job["job_name"]
    assert endpoint["honorLabels"] is job["honor_labels"] is True


def test_the_port_needs_the_token_that_the_podmonitor_sends():
    (endpoint,) = yaml.safe_load((MONITORING / "podmonitor.yaml").read_text())["spec"]["podMetricsEndpoints"]
    (volume,) = (v for v in TEMPLATE["spec"]["volumes"] if "projected" in v)
    (mount,) = (m for m in CONTAINER["volumeMounts"] if m["name"] == volume["name"])
    (secret,) = (source["secret"] for source in volume["projected"]["sources"])
    (item,) = secret["items"]
    assert endpoint["authorization"]["credentials"] == {"name": secret["name"], "key": item["key"]}
    assert load(str(KUBERNETES / "reconciler.toml")).http.token_file == f"{mount['mountPath']}/{item['path']}"
    assert secret["optional"], "without the Secret the pod must still repair"
