"""Nodes on which the usual advice cannot work: an unprivileged guest, WSL2, Tegra and a driver container."""

import subprocess

import pytest

from tests.support.report import Report
from tests.workbench import files

from .test_advice import ASKS, hints, run

pytestmark = pytest.mark.kernel

DXG = "10:127"


def in_guest(bench, *arguments):
    """As root of a user namespace, which is what an unprivileged LXC guest has."""
    command = ["unshare", "--map-root-user", *bench.command(*arguments, "-o", "json")]
    return Report.printed_by(subprocess.run(command, capture_output=True, text=True))


class TestUnprivilegedGuest:
    def test_the_kernel_refuses_the_hooks_rule_there(self, v1):
        write = ["sh", "-c", f"/bin/echo c 195:0 rw > {v1.container().path}/devices.allow"]
        refused = subprocess.run(["unshare", "--map-root-user", *write], capture_output=True, text=True)
        assert "not permitted" in refused.stderr
        assert subprocess.run(write).returncode == 0

    def test_no_cgroups_stays_on(self, bench):
        bench.set_toolkit(no_cgroups=True)
        container = bench.gpu_container(0, wipe=False)  # a runtime sets no filter there
        (bench.dev / "nvidia-uvm").unlink()

        report = in_guest(bench, "doctor")

        advice = hints(report, "no-cgroups")
        assert advice.keys() == {None, container.id}
        assert all(hint.startswith("Leave no-cgroups on") for hint in advice.values())
        assert report["node"]["repair"].startswith("cannot work: this node runs in a user namespace")
        assert "this node's host" in hints(report, "missing-uvm")[None]
        assert not any(word in str(report) for word in ("= false", "modprobe", "selftest"))

    def test_the_driver_is_the_hosts_to_load(self, v2):
        files.unload_driver(v2.proc)
        assert "on this node's host" in hints(in_guest(v2, "once"), "no-driver")[None]


class TestWsl2:
    @pytest.fixture
    def wsl(self, bench):
        files.unload_driver(bench.proc)
        files.make_node(bench.dev / "dxg", DXG)
        return bench

    def test_a_container_that_may_not_open_dxg_is_named_and_gets_nothing(self, wsl):
        by_hook = ASKS | {"hook": True, "mounted": [(wsl.dev / "dxg", "/dev/dxg")]}
        wsl.container(**by_hook, granted=[DXG])
        wsl.container(**ASKS, devices={"/dev/dxg": DXG}, granted=())
        wiped = wsl.container(**by_hook, granted=[DXG]).wipe()
        volume = {"mounted": [(wsl.dev, "/dev/host", "plain")], "mounts": [("/dev", "/dev/host")]}
        by_volume, unhooked = wsl.container(**volume, granted=()), wsl.container(**ASKS)

        audit, report = wsl.once(), run(wsl, "doctor")

        assert {(f["container"], f["code"]) for f in report.findings if f["container"]} == {
            (wiped.id, "node-not-allowed"),
            (by_volume.id, "node-not-allowed"),
            (unhooked.id, "hook-never-ran"),
        }
        message = report.messages(wiped)["node-not-allowed"]
        assert message.startswith(f"{wiped.id[:12]}: the container sees /dev/dxg ({DXG})")
        assert hints(report, "node-not-allowed")[wiped.id].endswith("with --device or CDI.")
        assert "modprobe" not in str([audit, report])
        assert "CDI" in report["node"]["lasting_cure"]
        assert wiped.allowed([DXG]) == by_volume.allowed([DXG]) == set()


def test_the_daemon_does_not_advise_modprobe_on_wsl2(v2):
    files.unload_driver(v2.proc)
    files.make_node(v2.dev / "dxg", DXG)
    log = v2.daemon().log
    assert ("/dev/dxg" in log, "modprobe" in log) == (True, False)


def test_tegra_needs_neither_the_nvidia_module_nor_uvm(v2):
    files.make_node(v2.dev / "nvhost-ctrl-gpu", "498:2")
    files.load_driver(v2.proc, {})
    assert "missing-uvm" not in run(v2, "doctor").codes
    files.unload_driver(v2.proc)
    assert "nvgpu" in hints(v2.once(), "no-driver")[None]


def test_a_driver_in_a_container_is_restarted_there(v2):
    files.write(v2.root / "run/nvidia/driver/usr/lib64/libnvidia-ml.so.1", "")
    files.load_driver(v2.proc, {})
    assert "restart the driver's pod" in hints(run(v2, "doctor"), "missing-uvm")[None]
