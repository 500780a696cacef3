"""`ok` means that the job can use its GPU, and an alert fires when it cannot."""

import json
import os
import time

import pytest

from tests.patches import timing
from tests.support.alerts import assert_firing
from tests.support.report import Report
from tests.support.waiting import wait_until
from tests.workbench import files
from tests.workbench.files import CONTROL, MAJORS, UUIDS, with_companions

from .test_rootless import SLICE, rootless

pytestmark = pytest.mark.kernel

GIVEN = with_companions(0)
FUSE = "10:229"


def without_gpu(bench, **options):
    """It has a /dev of its own."""
    return bench.container(granted=(), mounted=[(bench.config, "/dev/other")], **options)


def move_uvm(bench):
    files.load_driver(bench.proc, MAJORS | {"nvidia-uvm": 507})
    for minor, name in enumerate(("nvidia-uvm", "nvidia-uvm-tools")):
        files.make_node(bench.dev / name, f"507:{minor}")


def test_no_alert_fires_on_a_healthy_node(v2):
    """Nor for containers that never had a GPU, or that have no use for theirs."""
    v2.set_toolkit(hardened=True)
    time.sleep(0.02)
    v2.healthy(0).take("195:0")
    for replica in (0, 1):
        v2.pod([f"{UUIDS[1]}::{replica}"], **v2.by_hook(1), granted=with_companions(1))
    v2.container(granted=(), hook=True, env=["NVIDIA_VISIBLE_DEVICES=all"])
    v2.container(granted=(), mounted=[(v2.dev, "/dev/host", "plain")], mounts=[("/dev", "/dev/host")])
    every_node = {f"/dev/nvidia{minor}": f"195:{minor}" for minor in range(4)} | {"/dev/nvidia-uvm": "400:0"}
    v2.container(wipe=False, devices=every_node, access="", rules=[{"allow": True, "access": "rwm"}])
    v2.cgroup(SLICE).wipe()
    rootless(v2)
    daemon = v2.daemon()
    assert daemon.metric("findings", code="parent-denies") == daemon.metric("findings", code="released") == 1
    assert daemon.metric("findings", code="toolkit-refused") == 1
    assert_firing(daemon.scrape())


@pytest.mark.parametrize("code", ["no-cgroups", "hook-never-ran", "allocation-not-given"])
def test_a_gpu_that_was_promised_and_never_given_raises_an_alert(v2, code):
    if code == "no-cgroups":
        v2.healthy(0, granted=())
    else:
        given = v2.by_hook(0) | {"granted": GIVEN} if code == "allocation-not-given" else {"mounted": ()}
        v2.pod(UUIDS[:2], **given)
    page = v2.cli("once", "--dry-run", "--output=prometheus").stdout
    assert f'gpu_cgroup_container_findings{{code="{code}"' in page
    assert_firing(page, "UnusableGpu")


class TestAStaleNode:
    def test_it_has_failed_until_the_node_is_made_again(self, bench):
        nodes = {"/dev/nvidia0": "195:0", "/dev/nvidiactl": CONTROL, "/dev/nvidia-uvm": "508:0"}
        container = without_gpu(bench, devices=nodes).as_root("mknod /dev/nvidia-uvm c 508 0")
        bench.configure(sweep_interval=0.2)
        daemon = bench.daemon()
        move_uvm(bench)
        daemon.wait_for("containers", 1, state="failed")
        report = bench.once()
        assert (report.status, report.state(container), report.of(container)["missing"]) == (
            1,
            "failed",
            ["507:0"],
        )
        bench.history.wait_for("ongoing")
        assert_firing(daemon.scrape(), "UnrepairedDrift")
        assert daemon.repairs("failed") == 1

        container.as_root("rm /dev/nvidia-uvm; mknod /dev/nvidia-uvm c 507 0")
        daemon.wait_for("containers", 1, state="ok")
        report = bench.once()
        assert (report.status, report.codes(container), container.allowed(["507:0"])) == (0, set(), {"507:0"})
        # `once` may end the incident first, and knows less about its length than the daemon.
        wait_until(lambda: bench.history.wait_for("recovered")[0]["outage_seconds"] > 0.2, "its length")

    def test_a_container_that_does_not_use_cuda_has_only_the_finding(self, v2):
        container = v2.healthy(0, env=["NVIDIA_DRIVER_CAPABILITIES=utility"])
        v2.once()
        move_uvm(v2)
        report = v2.once()
        assert (report.status, "stale-container-node" in report.codes(container)) == (0, True)


class TestItsOtherCgroups:
    def test_a_nested_container_shares_the_repair_as_it_shared_the_loss(self, v1):
        container = v1.healthy(0)
        v1.daemon()
        nested = container.child("docker").child("c" * 64).start()
        wait_until(lambda: str(nested.path.stat().st_ino) in record_of(container), "a look at the child")
        container.deny(*GIVEN)
        nested.wait_for(GIVEN)

    def test_one_that_we_never_saw_healthy_is_not_ok(self, v1):
        container = v1.healthy(0)
        container.child("c" * 64).start()
        container.deny(*GIVEN)
        report = v1.once()
        assert (report.state(container), "unknown-child" in report.codes(container)) == ("unknown", True)

    def test_a_wipe_inside_it_on_v2(self, v2):
        container = v2.healthy(0)
        container.child("restricted").wipe().start()
        nested = container.child("docker-1.scope").create(granted=GIVEN).start()
        v2.configure(sweep_interval=0.2)
        daemon = v2.daemon()
        assert daemon.metric("containers", state="ok") == 1
        nested.wipe()
        daemon.wait_for("containers", 1, state="unknown")
        assert "cgroup docker-1.scope keeps" in v2.once().messages(container)["child-denies"]
        assert nested.allowed() == set()
        nested.stop()
        daemon.wait_for("containers", 1, state="ok")

    def test_a_first_process_that_was_moved_out(self, bench):
        container = bench.healthy(0).write_pid_file()
        bench.configure(sweep_interval=0.2)
        daemon = bench.daemon()
        (bench.cgroup("/elsewhere").wipe().path / "cgroup.procs").write_text(str(container.process.pid))
        daemon.wait_for("containers", 1, state="unknown")
        assert "moved out of its cgroup" in daemon.log
        (container.path / "cgroup.procs").write_text(str(container.process.pid))
        daemon.wait_for("containers", 1, state="ok")


def record_of(container):
    return os.getxattr(container.path, "trusted.gpu-cgroup-reconciler.record").decode()


class TestDevicesThatWeDoNotGrant:
    def test_the_hosts_dev_as_a_volume(self, bench):
        files.make_node(bench.dev / "sda", "8:0", "b")
        volume = {"mounted": [(bench.dev, "/dev/host", "plain")], "mounts": [("/dev", "/dev/host")]}
        container = bench.container(granted=(), **volume)
        assert (bench.once().containers, container.allowed()) == ([], set())
        message = bench.explain(container.id).messages(container)["node-not-allowed"]
        assert "/dev/host/nvidia0 (195:0)" in message and "sda" not in message

    def test_other_kinds_of_device(self, bench):
        lost = without_gpu(bench, devices={"/dev/fuse": FUSE}).as_root("mknod /dev/fuse c 10 229").wipe()
        closed = without_gpu(bench).as_root("mknod /dev/kvm c 10 232; mknod /dev/null c 1 3")
        read_only = without_gpu(bench, devices={"/dev/fuse": FUSE}, access="r")
        read_only.as_root("mknod /dev/fuse c 10 229")
        assert not {"device-lost", "node-not-allowed"} & bench.once().codes
        report = Report.printed_by(bench.cli("doctor", "--output=json"))
        assert [report.codes(each) for each in (lost, closed, read_only)] == [
            {"device-lost"},
            {"node-not-allowed"},
            set(),
        ]
        assert "/dev/fuse (10:229)" in report.messages(lost)["device-lost"]
        assert "sees /dev/kvm (10:232), but" in report.messages(closed)["node-not-allowed"]
        assert lost.allowed([FUSE]) == set()


class TestDevicesThatArriveLater:
    def test_a_mount_and_a_rule_in_a_container_that_had_no_gpu(self, bench):
        container = without_gpu(bench)
        daemon = bench.daemon()
        container.mount("nvidia0", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools").set_access(GIVEN)
        daemon.wait_for("containers", 1, state="ok")
        for _ in range(2):
            container.wipe().wait_for(GIVEN)

    def test_a_node_that_comes_seconds_after_its_rule(self, v2):
        container = without_gpu(v2)
        daemon = v2.daemon()
        container.set_access({"195:1"})
        time.sleep(2.5)
        container.mount("nvidia1")
        daemon.wait_for("container_excess_devices", 0)
        container.wipe().wait_for({"195:1"})

    def test_a_node_that_is_found_only_at_the_wipe(self, bench):
        container = without_gpu(bench)
        daemon = bench.daemon(patch=timing.no_late_follow_ups())
        container.set_access({"195:1"})
        daemon.wait_for("container_excess_devices", 1)
        time.sleep(0.3)
        container.as_root("mknod /dev/nvidia1 c 195 1").wipe().wait_for({"195:1"})

    def test_a_node_that_is_made_after_the_rule_has_gone_earns_nothing(self, bench):
        container = without_gpu(bench)
        bench.configure(sweep_interval=0.1)
        daemon = bench.daemon()
        container.set_access({"195:1"})
        daemon.wait_for("container_excess_devices", 1)
        container.wipe()
        daemon.wait_for("containers", 0)
        time.sleep(0.5)
        container.as_root("mknod /dev/nvidia1 c 195 1").wipe()
        time.sleep(0.7)
        assert container.allowed() == set()

    def test_volumes_that_an_agent_allowed_before_our_first_look(self, bench):
        names = ("nvidia0", "nvidiactl")
        mounted = [(bench.dev / name, f"/dev/{name}", "plain") for name in names]
        container = bench.container(granted=(), mounted=mounted, mounts=[(m[1], m[1]) for m in mounted])
        container.set_access({"195:0", CONTROL})
        assert bench.once().of(container)["excess"] == []
        container.wipe()
        assert (bench.once().state(container), container.allowed()) == ("repaired", {"195:0", CONTROL})

    def test_one_beyond_the_allocation_is_named_and_not_kept(self, bench):
        pod = bench.pod([UUIDS[0]], granted=GIVEN)
        bench.once()
        pod.as_root("mknod /dev/nvidia1 c 195 1").set_access(with_companions(0, 1))
        assert "/dev/nvidia1" in bench.once().messages(pod)["excess-access"]
        pod.wipe()
        assert ("/dev/nvidia1" in bench.once().messages(pod)["not-allocated"], pod.allowed()) == (True, GIVEN)


@pytest.mark.parametrize("was_seen", [True, False], ids=["seen before", "not seen before"])
def test_two_pods_with_one_gpu_after_a_lost_checkpoint(v2, was_seen):
    first, other = v2.pod([UUIDS[0]], granted=GIVEN), v2.pod([UUIDS[1]], granted=with_companions(1))
    if was_seen:
        v2.once()
    v2.entries.clear()
    second = v2.pod([UUIDS[0]], pod_name="second", granted=GIVEN)
    report = v2.once()
    assert [report.codes(pod) for pod in (first, second, other)] == [{"gpu-shared"}, {"gpu-shared"}, set()]
    assert f"{UUIDS[0]} is also held by ml/second/" in v2.once(first.id).messages(first)["gpu-shared"]
    if was_seen:
        assert_firing(v2.daemon().scrape(), "SharedGpu")


def test_the_sharing_ends_when_one_pod_gives_the_gpu_up(v2):
    first = v2.pod(UUIDS[:2], granted=with_companions(0, 1))
    v2.once()
    v2.entries.clear()
    v2.pod([UUIDS[1]], pod_name="second", granted=with_companions(1))
    assert "gpu-shared" in v2.once().codes
    first.take("195:1")
    assert "gpu-shared" not in v2.once().codes


def test_a_loss_that_happened_outranks_the_forecast(v1):
    v1.use_runc("1.1.5")
    container, untouched = v1.healthy(0), v1.healthy(1)
    daemon = v1.daemon()
    assert daemon.metric("containers_at_risk") == daemon.metric("containers_needing_reconciler") == 0
    container.wipe().wait_for(GIVEN)
    daemon.wait_for("containers_at_risk", 1)
    assert "no: 1 container(s)" in v1.cli("status").stdout
    daemon.stop()

    report = v1.once(dry_run=True)
    verdicts = [(report.of(c)["at_risk"], report.of(c)["needs_reconciler"]) for c in (container, untouched)]
    assert verdicts == [(True, True), (False, False)]
    assert json.loads(record_of(container))["loss"] == 2


def test_a_release_that_is_undone_and_a_parents_denial_are_no_such_loss(v2):
    v2.use_runc("1.1.5")
    container = v2.healthy(0, 1).take("195:1")
    v2.release(container.id, undo=True)
    parent = v2.cgroup("/k8s.io").wipe()
    assert v2.once().state(container) == "failed"
    parent.detach()
    entry = v2.once().of(container)
    assert (entry["state"], entry["at_risk"]) == ("ok", False)
