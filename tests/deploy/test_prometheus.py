"""A real Prometheus scrapes the real daemon through a loss and a repair, on the rig's loopback."""

import json
import re
import signal
from dataclasses import replace

import pytest

from tests.rig import GPUS, Pod, devices_of, wait_until
from tests.support.prometheus import DASHBOARD, expand, panels, running, serve_dcgm, shipped_config

from .support import MONITORING, need

pytestmark = pytest.mark.kernel

POD = Pod("train-0", (GPUS[0],), namespace="ml")
GREEDY = Pod("greedy", (GPUS[1],))
WORKLOAD = {"namespace": "ml", "pod": "train-0", "container": "main"}
DCGM_EXPORTER = """\
DCGM_FI_DEV_GPU_UTIL{gpu="0",namespace="ml",pod="train-0",container="main"} 7
DCGM_FI_DEV_GPU_UTIL{gpu="1",namespace="ml",pod="bystander",container="main"} 99
"""


@pytest.fixture
def prometheus(rig, tmp_path):
    """The shipped config, faster, and with the labels that the PodMonitor puts on a target."""
    need("prometheus", "prometheus")
    config, dcgm = shipped_config(), serve_dcgm(rig, DCGM_EXPORTER)
    (job,) = config["scrape_configs"]
    job["static_configs"][0]["labels"] = dict.fromkeys(WORKLOAD, "of-the-daemon")
    config["scrape_configs"] += [dcgm, dcgm | {"job_name": "node", "metrics_path": "/textfile.txt"}]
    with running(rig, config, tmp_path) as server:
        yield server


def test_alerts_and_every_dashboard_query_see_a_loss_and_its_repair(rig, prometheus):
    rig.kubelet.allocate(POD, GREEDY)
    container = rig.kubelet.run_cri(POD)
    rig.systemctl("daemon-reload")
    assert container.allowed() == set()
    rig.kubelet.run_cri(replace(GREEDY, gpus=GPUS[1:3]))
    rig.write("/run/typo.toml", "dry_rum = true\n")
    textfile = rig.reconciler("once", "--dry-run", "--output=prometheus", "--config=/run/typo.toml").stdout
    rig.write("/run/dcgm/textfile.txt", textfile)

    alerts = prometheus.alerts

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
        title: [prometheus.ever(expand(query)) for query in queries]
        for title, queries in panels(of_questions=False).items()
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
