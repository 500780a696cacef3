"""A real Prometheus scrapes the real daemon through a loss and a repair, on the rig's loopback."""

import json
import math
import re
import signal
import subprocess
import time
from dataclasses import replace
from urllib.parse import urlencode

import pytest
import yaml

from tests.rig import GPUS, Pod, devices_of, wait_until

from .support import MONITORING, need

pytestmark = pytest.mark.kernel

DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
POD = Pod("train-0", (GPUS[0],), namespace="ml")
GREEDY = Pod("greedy", (GPUS[1],))
WORKLOAD = {"namespace": "ml", "pod": "train-0", "container": "main"}
DCGM_EXPORTER = """\
DCGM_FI_DEV_GPU_UTIL{gpu="0",namespace="ml",pod="train-0",container="main"} 7
DCGM_FI_DEV_GPU_UTIL{gpu="1",namespace="ml",pod="bystander",container="main"} 99
"""


class Prometheus:
    def __init__(self, rig):
        self._rig = rig
        self._start = time.time()

    def api(self, route, **parameters):
        fields = urlencode(parameters)
        url = f"http://127.0.0.1:9090/api/v1/{route}?{fields}"
        answer = json.loads(self._rig.run("curl", "--silent", url).stdout)
        assert answer["status"] == "success", f"{parameters}: {answer}"
        return answer["data"]

    def ready(self):
        return self._rig.run("curl", "--fail", "http://127.0.0.1:9090/-/ready", check=False).returncode == 0

    def now(self, query):
        return self.api("query", query=query)["result"]

    def ever(self, query):
        """The labels and the highest value of each series that the query has had since the start."""
        found = self.api("query_range", query=query, start=self._start, end=time.time(), step=0.1)["result"]
        numbers = [
            (s["metric"], [float(v) for _, v in s["values"] if math.isfinite(float(v))]) for s in found
        ]
        return [(labels, max(values)) for labels, values in numbers if values]


def scrape_config():
    """The shipped config, faster, and with the labels that the PodMonitor puts on a target."""
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    (job,) = config["scrape_configs"]
    job["static_configs"][0]["labels"] = dict.fromkeys(WORKLOAD, "of-the-daemon")
    dcgm = {
        "job_name": "dcgm",
        "metrics_path": "/metrics.txt",
        "static_configs": [{"targets": ["127.0.0.1:9400"]}],
    }
    node_exporter = dcgm | {"job_name": "node", "metrics_path": "/textfile.txt"}
    config["scrape_configs"] += [dcgm, node_exporter]
    return config


@pytest.fixture
def prometheus(rig, tmp_path):
    need("prometheus", "prometheus")
    rig.write("/run/dcgm/metrics.txt", DCGM_EXPORTER)
    rig.spawn("busybox", "httpd", "-f", "-p", "127.0.0.1:9400", "-h", "/run/dcgm")
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(scrape_config()))
    command = ["nsenter", f"--target={rig.init_pid}", "--net", "prometheus", "--config.file=prometheus.yml"]
    command += ["--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:9090"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            server = Prometheus(rig)
            wait_until(server.ready, "Prometheus")
            yield server
        finally:
            process.kill()


def expand(query):
    """What Grafana sends when every node is selected."""
    (instance,) = (v for v in DASHBOARD["templating"]["list"] if v["name"] == "instance")
    return query.replace("$instance", instance["allValue"]).replace("$__rate_interval", "1m")


def test_alerts_and_every_dashboard_query_see_a_loss_and_its_repair(rig, prometheus):
    rig.kubelet.allocate(POD, GREEDY)
    container = rig.kubelet.run_cri(POD)
    rig.systemctl("daemon-reload")
    assert container.allowed() == set()
    rig.kubelet.run_cri(replace(GREEDY, gpus=GPUS[1:3]))
    rig.write("/run/typo.toml", "dry_rum = true\n")
    textfile = rig.reconciler("once", "--dry-run", "--output=prometheus", "--config=/run/typo.toml").stdout
    rig.write("/run/dcgm/textfile.txt", textfile)

    def alerts(name):
        return [a["labels"] for a in prometheus.api("alerts")["alerts"] if a["labels"]["alertname"] == name]

    def lost():
        return any(WORKLOAD.items() <= labels.items() for labels in alerts("GpuCgroupUnrepairedDrift"))

    rig.reconciler.configure(dry_run=True, prevent=False, sweep_interval=1)
    daemon = rig.reconciler.start()
    wait_until(lost, "a pending alert that names the workload")
    latecomer = rig.spawn("sh", "-c", f"echo 0 >{container.directory}/cgroup.procs; exec sleep infinity")
    long_enough = 'count_over_time(gpu_cgroup_container_missing_devices{pod="train-0"}[1m]) > 6'
    wait_until(lambda: prometheus.now(long_enough), "the outage to outlast the alert's threshold")
    assert alerts("GpuCgroupLongOutage") == alerts("GpuCgroupProcessesNeedRestart") == []

    rig.reconciler.configure(prevent=False, sweep_interval=1)
    daemon.send_signal(signal.SIGHUP)
    wait_until(lambda: container.allowed() == devices_of(GPUS[0]), "the repair")
    wait_until(lambda: not lost(), "the alert to clear")
    wait_until(lambda: prometheus.now('gpu_cgroup_repairs_total{result="repaired"} > 0'), "a scrape")
    wait_until(lambda: prometheus.now("DCGM_FI_DEV_GPU_UTIL"), "a scrape of dcgm-exporter's stand-in")
    wait_until(lambda: alerts("GpuCgroupExcessAccess"), "a pending alert on excess access")
    assert [labels["pod"] for labels in alerts("GpuCgroupExcessAccess")] == ["greedy"]
    wait_until(lambda: alerts("GpuCgroupLongOutage"), "an alert on the outage")
    wait_until(lambda: alerts("GpuCgroupCheckError"), "a pending alert on the textfile")
    (labels,) = wait_until(lambda: alerts("GpuCgroupProcessesNeedRestart"), "a pending alert on the process")
    assert WORKLOAD.items() <= labels.items()

    shown = {
        panel["title"]: [prometheus.ever(expand(target["expr"])) for target in panel["targets"]]
        for panel in DASHBOARD["panels"]
    }
    assert [title for title, results in shown.items() if not all(results)] == []
    assert shown["GPUs"] == [[({}, len(GPUS))]]
    assert shown["Without GPUs"] == [[({}, 1)]]
    assert ({"instance": "127.0.0.1:19195", **WORKLOAD}, 4) in shown["Missing devices"][0]
    repairs = {labels["result"]: value for labels, value in shown["Losses and repairs"][1]}
    assert repairs["repaired"] > 0 == repairs["failed"]
    assert shown["Processes to restart"] == [[({}, 1)]]
    assert shown["Processes to restart, by container"] == [[({"instance": "127.0.0.1:19195", **WORKLOAD}, 1)]]
    assert shown["Need the reconciler"] == [[({}, 2)]]
    assert all(seconds > 5 for ((_, seconds),) in shown["Outage length"])
    triggers = {labels["trigger"] for labels, _ in shown["Incidents by trigger"][0]}
    assert triggers == {"daemon-reload", "unit-change", "runtime-update", "unknown"}
    ((labels, utilization),) = shown["GPU utilization of affected containers"][0]
    assert (labels["pod"], utilization) == ("train-0", 7)

    # A misspelt metric gives no error, only a rule that never fires or a variable with no choices.
    text = (MONITORING / "alerts.yml").read_text() + json.dumps(DASHBOARD)
    assert set(re.findall(r"gpu_cgroup_\w+", text)) <= set(prometheus.api("label/__name__/values"))
    (group,) = prometheus.api("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    assert alerts("GpuCgroupDaemonStalled") == alerts("GpuCgroupSourceDown") == []
    assert alerts("GpuCgroupRepeatedIncidents") == alerts("GpuCgroupIncidentsDropped") == []

    latecomer.stop()
    wait_until(lambda: not alerts("GpuCgroupProcessesNeedRestart"), "the alert on the process to clear")
    daemon.stop()
    wait_until(lambda: alerts("GpuCgroupDaemonDown"), "a pending alert on the stopped daemon")
