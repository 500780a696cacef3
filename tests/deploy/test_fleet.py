"""The manual's queries and the dashboard's rows, on a real Prometheus that scrapes four different nodes."""

import contextlib
import json
import re
import time

import pytest

from reconciler.doctor.readiness import FIRST_WITH_CDI
from tests.e2e import steps
from tests.e2e.steps import start_daemon
from tests.rig import GPUS, Pod, wait_until
from tests.rig.engines import Docker
from tests.support import prometheus
from tests.support.prometheus import expand

from .support import CHECKOUT, need, run

MANUAL = (CHECKOUT / "docs/fleet.md").read_text()
WHO, SAVED, AT_RISK, CDI, NEEDED = re.findall(r"```promql\n(.*?)```", MANUAL, re.S)
DCGM_EXPORTER = """\
DCGM_FI_DEV_GPU_UTIL{gpu="0",namespace="ml",pod="train-0",container="main"} 0
DCGM_FI_DEV_GPU_UTIL{gpu="1",namespace="ml",pod="train-0",container="main"} 80
DCGM_FI_DEV_GPU_UTIL{gpu="2",namespace="ml",pod="resting",container="main"} 0
"""
WHERE = ("instance", "pod", "container", "trigger")


def test_the_manual_gives_the_versions_that_doctor_does():
    (row,) = re.findall(r"`cdi-unsupported` \| (.*)", MANUAL)
    given = {
        name: (int(major), int(minor)) for name, major, minor in re.findall(r"([\w-]+) (\d+)\.(\d+)", row)
    }
    assert given == FIRST_WITH_CDI


# The minutes of two days, of which the query covers the last 12 hours. "_" is a minute without the container.
NIGHTS = {
    "hit before the night": ("0x100 5x2780", None),
    "hit before it and in it": ("0x100 5x2400 8x379", 3),
    "first seen after its loss": ("_x2500 4x380", 4),
    "a nightly job, first seen after its loss": ("_x1500 0x10 _x989 4x10 _x370", 4),
    "first seen after its loss, and then restarted": ("_x2500 4x9 0x370", 4),
    "three runs under one name": ("_x2500 0x49 4x49 0x49 4x49 0x49 4x130", 12),
    "the daemon was restarted at dusk": ("0x100 5x2040 _x30 5x708", None),
}


def test_the_first_query_on_containers_that_come_and_go(tmp_path):
    need("promtool", "prometheus")
    metric = "gpu_cgroup_container_outage_seconds_total"
    check = {
        "expr": f"round({WHO})",
        "eval_time": "48h",
        "exp_samples": [{"labels": f'{{case="{k}"}}', "value": v} for k, (_, v) in NIGHTS.items() if v],
    }
    series = [{"series": f'{metric}{{case="{k}"}}', "values": values} for k, (values, _) in NIGHTS.items()]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "cases.json").write_text(json.dumps({"evaluation_interval": "1h", "tests": [case]}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "cases.json")


@contextlib.contextmanager
def scraping(nodes, folder):
    home, config = next(iter(nodes.values())), prometheus.shipped_config("250ms")
    with contextlib.ExitStack() as stack:
        config["scrape_configs"][0]["static_configs"] = [
            {"targets": [stack.enter_context(prometheus.forwarded(home, rig))], "labels": {"instance": name}}
            for name, rig in nodes.items()
        ]
        config["scrape_configs"].append(prometheus.serve_dcgm(home, DCGM_EXPORTER))
        for job in config["scrape_configs"]:
            job.pop("scrape_interval", None)
        yield stack.enter_context(prometheus.running(home, config, folder))


@pytest.mark.kernel
def test_four_questions(boot, tmp_path):
    need("prometheus", "prometheus")
    nodes = {
        "protected": boot(),
        "canary": boot(),
        "ready": boot(debian=13),
        "driverless": boot(driver=False),
    }
    protected, canary, ready, driverless = nodes.values()

    # Docker 20.10 with prevention on.
    for number in range(3):
        protected.docker.run(f"--gpus=device={number}")
    start_daemon(protected, prevent=True).wait_for("preventions_total", 3, result="applied")

    # Kubernetes in a dry run. One pod lost its two GPUs before anything watched.
    hit, resting = Pod("train-0", GPUS[:2], namespace="ml"), Pod("resting", (GPUS[2],), namespace="ml")
    canary.kubelet.allocate(hit, resting)
    pod = canary.kubelet.run_cri(hit)
    steps.reload(canary)
    canary.kubelet.run_cri(resting)
    observing = start_daemon(canary, dry_run=True, sweep_interval=1)

    # Docker 26 with CDI, which only repairs.
    ready.toolkit.generate_cdi_spec()
    ready.docker = Docker(ready, ready.containerd, {"features": {"cdi": True}})
    earlier, later = (ready.docker.run("--gpus=device=0", name=name) for name in ("earlier", "later"))
    repairing = start_daemon(ready)
    steps.set_property(ready, earlier)
    repairing.wait_for("container_incidents_total", 1)
    start_daemon(driverless)

    with scraping(nodes, tmp_path) as server:

        def wait_for(query, *labels, keys):
            wait_until(lambda: set(server.values(query, *labels)) == keys, lambda: f"{server.now(query)}")
            return server.values(query, *labels)

        def is_scraped_since(moment):
            return server.values(f"count(timestamp(gpu_cgroup_build_info) > {moment})") == {(): len(nodes)}

        def wait_for_scrapes():
            moment = time.time()
            wait_until(lambda: is_scraped_since(moment), "a scrape of every node")
            return moment

        wait_for_scrapes()
        assert server.values(AT_RISK, "instance") == {("canary",): 2, ("ready",): 2}
        risky = wait_until(
            lambda: len(found := server.alerts("GpuCgroupContainersAtRisk")) == 2 and found, "alerts"
        )
        assert {labels["instance"] for labels in risky} == {"canary", "ready"}

        # The night begins.
        dusk = wait_for_scrapes()
        wait_for_scrapes()
        for count in range(1, 11):
            steps.reload(protected)
            protected.reconciler.wait_for("losses_prevented_total", 3 * count)
        steps.set_property(ready, later)
        repairing.wait_for("container_incidents_total", 2)
        canary.spawn("sh", "-c", f"echo 0 >{pod.directory}/cgroup.procs; exec sleep infinity")
        observing.wait_until(lambda: observing.metric("container_outage_seconds_total") > 1, "a long outage")
        wait_for_scrapes()
        canary.reconciler.once("ml/train-0", "--no-dry-run")
        observing.wait_for("processes_needing_restart", 1)
        (long,), (short,) = canary.reconciler.history.wait_for("repaired"), ready.reconciler.history("later")
        observing.wait_for("container_outage_seconds_total", pytest.approx(long["outage_seconds"], abs=1e-5))
        wait_for_scrapes()

        # Prometheus extrapolates to the ends of a period, so its increases are not exact.
        of_pod = ("canary", "train-0", "main", "daemon-reload")
        of_earlier, of_later = (("ready", "", name, "unit-change") for name in ("earlier", "later"))
        who = wait_for(WHO, *WHERE, keys={of_pod, of_earlier, of_later})
        assert who[of_pod] == pytest.approx(long["outage_seconds"], rel=0.25)
        assert who[of_later] == pytest.approx(short["outage_seconds"], rel=0.25)
        night = WHO.replace("12h", f"{int(1000 * (time.time() - dusk))}ms")
        assert server.values(night, *WHERE).keys() == {of_pod, of_later}

        saved = server.values(SAVED, "what")
        assert saved["losses prevented",] == pytest.approx(30, rel=0.25)
        assert saved["losses repaired",] == pytest.approx(2, rel=0.25)
        assert 0 < saved["GPU seconds lost",] < 2.5 * long["outage_seconds"]

        blockers = {("protected", code) for code in ("cdi-unsupported", "no-cdi-spec", "no-char-links")}
        blockers |= {("canary", code) for code in ("cdi-unsupported", "no-char-links")}
        cdi = wait_for(CDI, "instance", "code", keys={("ready", ""), *blockers})
        assert cdi == {("ready", ""): 1} | dict.fromkeys(blockers, 0)
        assert server.values(NEEDED, "instance").keys() == {("protected",), ("canary",), ("ready",)}

        queries = {title: expand(query) for title, (query,) in prometheus.panels(of_questions=True).items()}

        def shown(title, *labels):
            return server.values(queries.pop(title), *labels)

        assert shown("Time without GPUs", *WHERE) == pytest.approx(who, rel=0.25)
        assert shown("Incidents, by container", *WHERE) == pytest.approx(dict.fromkeys(who, 1), rel=0.25)
        assert shown("Losses prevented")[()] == pytest.approx(30, rel=0.25)
        assert shown("Losses repaired")[()] == pytest.approx(2, rel=0.25)
        assert shown("GPU time lost")[()] == pytest.approx(sum(who.values()) + who[of_pod], rel=0.25)
        assert shown("Idle GPUs with a process to restart", "pod", "gpu") == {("train-0", "0"): 0}
        at_risk = shown("Containers at risk, by node", "instance")
        assert at_risk == server.values(AT_RISK, "instance")
        assert (shown("Nodes at risk"), at_risk["ready",]) == ({(): 2}, 2)
        assert ("resting", "main") in shown("Containers at risk", "pod", "container")
        assert shown("Ready for CDI", "instance").keys() == {("ready",)}
        assert shown("Blocked from CDI", "instance", "code").keys() == blockers
        assert shown("Not known", "instance").keys() == {("driverless",)}
        assert queries == {}
