"""A fabric manager that has failed, which CUDA reports as error 802."""

import shutil

import pytest

from tests.workbench import files

from .test_advice import run

pytestmark = pytest.mark.kernel

IN_PROGRESS, COMPLETED = "2", "3"


def add_switch(bench):
    files.write(bench.proc / "driver/nvidia-nvswitch/devices/0000:c1:00.0/information", "")


def faults(report):
    return [finding["message"] for finding in report.findings if finding["code"] == "fabric-manager"]


def test_switches_without_a_fabric_manager(v2):
    container = v2.healthy(0)
    (v2.proc / "driver/nvidia-nvswitch/devices").mkdir(parents=True)
    assert faults(run(v2, "doctor")) == []

    add_switch(v2)
    for report in (run(v2, "doctor"), v2.explain(container.id)):
        [message] = faults(report)
        assert "no fabric manager is running, so CUDA fails with error 802" in message
        assert (report.status, report.state(container)) == (0, "ok")

    manager = shutil.copy(shutil.which("sleep"), v2.root / "nv-fabricmanager")
    v2.processes.start(v2.cgroup("/nvidia-fabricmanager.service"), program=manager)
    assert faults(v2.explain(container.id)) == []


def test_the_gpus_own_state_outranks_the_list_of_processes(v2, nvml):
    v2.configure(paths={"nvml_library": nvml})
    [message] = faults(run(v2, "doctor", STANDIN_FABRIC=IN_PROGRESS))
    assert message.startswith("the fabric manager has not registered /dev/nvidia0, /dev/nvidia1")
    add_switch(v2)
    assert faults(run(v2, "doctor", STANDIN_FABRIC=COMPLETED)) == []
    assert len(faults(run(v2, "doctor"))) == 1, "a GPU before Hopper has no state"
