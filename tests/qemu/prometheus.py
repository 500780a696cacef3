"""A real Prometheus that finds its targets through the API server.

The Prometheus Operator is not packaged, so the PodMonitor and the PrometheusRule are translated here.
"""

import base64
import json
import re
import signal
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

from tests.cluster.cluster import LOOPBACK, Cluster, free_ports
from tests.cluster.monitoring import client_settings
from tests.support import conda


def scrape_config(monitor: dict, cluster: Cluster) -> dict:
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    namespace, meta = monitor["metadata"]["namespace"], "__meta_kubernetes_"
    wanted = {"pod_container_port_name": endpoint["port"]}
    for label, value in monitor["spec"]["selector"]["matchLabels"].items():
        wanted["pod_label_" + re.sub(r"\W", "_", label)] = value
    added = {"namespace": "namespace", "pod": "pod_name", "container": "pod_container_name"}
    spelling = {"sourceLabels": "source_labels", "targetLabel": "target_label"}

    def file_of(name: str, key: str) -> Path:
        file = cluster.directory / f"secret-{name}-{key}"
        secret = cluster.get(f"/api/v1/namespaces/{namespace}/secrets/{name}")
        file.write_bytes(base64.b64decode(secret["data"][key]))
        return file

    return {
        **client_settings(endpoint, file_of),
        "job_name": f"{namespace}/{monitor['metadata']['name']}",
        "metrics_path": endpoint["path"],
        "scrape_interval": endpoint["interval"],
        "honor_labels": endpoint["honorLabels"],
        "kubernetes_sd_configs": [
            {"role": "pod", "kubeconfig_file": str(cluster.kubeconfig), "namespaces": {"names": [namespace]}}
        ],
        "relabel_configs": [
            *({"action": "keep", "source_labels": [meta + key], "regex": it} for key, it in wanted.items()),
            *({"source_labels": [meta + source], "target_label": label} for label, source in added.items()),
            *({spelling.get(key, key): it for key, it in rule.items()} for rule in endpoint["relabelings"]),
        ],
    }


class Prometheus:
    def __init__(self, cluster: Cluster, program: Path, namespace: str):
        """It ends with the cluster."""
        self._cluster, self._program, self._namespace = cluster, program, namespace
        self._configure()
        [self._port] = free_ports(1)
        cluster.spawn(program, f"--web.listen-address={LOOPBACK}:{self._port}")

    def reload(self) -> None:
        self._configure()
        self._cluster.processes[self._program.name].send_signal(signal.SIGHUP)

    def _configure(self) -> None:
        cluster, objects = self._cluster, f"/apis/monitoring.coreos.com/v1/namespaces/{self._namespace}"
        [monitor] = cluster.get(f"{objects}/podmonitors")["items"]
        [rules] = cluster.get(f"{objects}/prometheusrules")["items"]
        config = {"rule_files": ["rules.yml"], "scrape_configs": [scrape_config(monitor, cluster)]}
        (cluster.directory / "rules.yml").write_text(json.dumps(rules["spec"]))
        (cluster.directory / "prometheus.yml").write_text(json.dumps(config))

    @staticmethod
    def fetch() -> Path:
        return conda.programs("prometheus") / "prometheus"

    def query(self, expression: str) -> list[dict]:
        """The labels of each series. There are none while the server starts."""
        with suppress(ConnectionError), closing(HTTPConnection(LOOPBACK, self._port, timeout=60)) as server:
            server.request("GET", f"/api/v1/query?{urlencode({'query': expression})}")
            answer = server.getresponse()
            if answer.status != 503:
                return [series["metric"] for series in json.load(answer)["data"]["result"]]
        return []
