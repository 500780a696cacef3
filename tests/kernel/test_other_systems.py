"""Kernels and runtimes that cannot run here, recreated from their source."""

import errno
import time
from contextlib import closing

import pytest

from reconciler.cgroup import bpf
from reconciler.cgroup.directory import Hierarchy
from reconciler.triggers.cgroups import CgroupWatcher
from tests.patches import kernels, timing
from tests.support.alerts import assert_firing
from tests.support.report import Report
from tests.support.waiting import wait_until
from tests.workbench import files
from tests.workbench.files import CONTROL, UUIDS, with_companions

pytestmark = pytest.mark.kernel

GIVEN = with_companions(0)
IN_SPEC = {"devices": {"/dev/nvidia0": "195:0", "/dev/nvidiactl": CONTROL}, "granted": ()}


def run_by(bench, container, runtime):
    state = {"runc": "state.json", "crun": "status"}[runtime]
    files.write(bench.root / f"run/containerd/runc/k8s.io/{container.id}/{state}", "{}")
    return container


def test_the_daemon_does_not_wake_itself_where_o_path_raises_events(v2):
    container, _ = v2.healthy(0), v2.container(granted=())
    container.child("inner").start()
    denied = v2.healthy(1, name="/denied/{id}")
    daemon = v2.daemon(patch=kernels.events_for_o_path() + timing.wakeups_counted(v2.root / "wakeups"))
    v2.cgroup("/denied").wipe()
    container.wipe().wait_for(GIVEN)
    daemon.wait_for("containers", 1, state="failed")
    denied.remove()

    def is_idle():
        before = (v2.root / "wakeups").read_text()
        time.sleep(1)
        return (v2.root / "wakeups").read_text() == before

    wait_until(is_idle, "a second without a wake-up")


def test_every_queued_event_is_read_at_once(v1):
    with closing(CgroupWatcher(str(v1.tops[1].parent))) as watcher:
        watcher.enter(Hierarchy(1, str(v1.tops[1])), "/")
        for number in range(400):
            v1.cgroup(f"/{number:064}")
        assert len(watcher.read()) == 400


class TestCrunUnderContainerd:
    def test_a_pod_is_at_risk_unless_its_spec_has_its_devices(self, v2):
        v2.use_runc("1.1.5")
        hooked = run_by(v2, v2.pod([UUIDS[0]], granted=GIVEN), "crun")
        by_cdi = run_by(v2, v2.pod(**IN_SPEC), "crun")
        under_runc = run_by(v2, v2.pod([UUIDS[1]], granted=with_companions(1)), "runc")
        by_ctr = run_by(v2, v2.healthy(2), "crun")
        report = v2.once()
        assert [report.of(each)["at_risk"] for each in (hooked, by_cdi, under_runc, by_ctr)] == [
            True,
            False,
            False,
            False,
        ]

    @pytest.mark.parametrize("is_known", [True, False], ids=["known", "with its state elsewhere"])
    def test_an_update_that_attaches_without_an_event_is_repaired_at_once(self, v2, is_known):
        pod = v2.pod([UUIDS[0]], granted=GIVEN)
        if is_known:
            run_by(v2, pod, "crun")
        v2.daemon()
        time.sleep(0.3)  # no look that follows the start is still due
        pod.update_as_crun().wait_for(GIVEN)


@pytest.mark.parametrize("printed", ["runc version spec: 1.0.2-dev", "spec: 1.0.1-dev"])
def test_a_runc_without_a_version_is_not_taken_for_a_new_one(v1, printed):
    v1.use_runc("")
    (v1.root / "runc").write_text(f"#!/bin/sh\necho {printed}\n")
    container = v1.healthy(0)
    entry = v1.once().of(container)
    assert (entry["at_risk"], entry["risk"].endswith("printed no version")) == (None, True)


class TestHiddenPrograms:
    def test_the_kernel_is_asked(self, v2):
        v2.use_runc("1.1.5")
        by_cdi, hooked = v2.pod(**IN_SPEC), v2.pod([UUIDS[1]], granted=with_companions(1))
        v2.set_toolkit()  # so that the mounts alone prove nothing
        daemon = v2.daemon(patch=kernels.hidden_programs())
        assert (daemon.metric("containers", state="ok"), daemon.metric("containers_at_risk")) == (2, 0)
        assert_firing(daemon.scrape())

        before = hooked.wipe().programs()
        daemon.wait_for("containers", 1, state="unknown")
        assert_firing(daemon.scrape(), "UnrepairedDrift", "UnknownContainers")
        report = Report.printed_by(v2.cli("once", "--output=json", patch=kernels.hidden_programs()))
        assert (report.state(by_cdi), set(report.of(hooked)["missing"])) == ("ok", with_companions(1))
        assert hooked.programs() == before

    def test_a_gpu_that_never_opened_is_not_taken_for_given(self, v2):
        container = v2.healthy(0, granted=())
        v2.set_toolkit()
        assert (
            Report.printed_by(v2.cli("once", "-ojson", patch=kernels.hidden_programs())).state(container)
            == "unknown"
        )
        assert (v2.once().state(container), container.allowed()) == ("ignored", set())


def test_a_load_that_a_signal_interrupts_is_tried_again(v2, monkeypatch):
    container, call, refusals = v2.gpu_container(0), bpf._bpf, [errno.EAGAIN] * 3

    def interrupted(command, *arguments):
        if command == bpf.BPF_PROG_LOAD and refusals:
            raise OSError(refusals.pop(), "Resource temporarily unavailable")
        return call(command, *arguments)

    monkeypatch.setattr(bpf, "_bpf", interrupted)
    assert (v2.once().state(container), container.allowed(), refusals) == ("repaired", GIVEN, [])


def test_linux_3_10_with_systemd_219(v1, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr("os.setxattr", refuse)
    container = v1.healthy(0, name="/system.slice/docker-{id}.scope")
    time.sleep(0.05)
    files.write(v1.root / f"run/systemd/system/{container.path.name}.d/50-CPUShares.conf", "")
    container.wipe()
    report = v1.once()
    assert "has no extended attributes" in report.messages(container)["record-not-kept"]
    assert "CAP_SYS_ADMIN" not in str(report.findings)
    assert v1.history()[0]["trigger"]["detail"] == "CPUShares was set on the container's unit"
