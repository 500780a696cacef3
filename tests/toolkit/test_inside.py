"""The container's side, in containers that Docker and the toolkit made."""

import pytest

from tests.rig import libraries
from tests.support.report import Report

from .setups import CDI, LEGACY, on

pytestmark = pytest.mark.kernel

INSIDE = {"missing-uvm", "missing-node", "node-permissions", "driver-mismatch", "not-inspected"}
INSIDE |= {"stale-container-node", "stale-cdi-spec", "toolkit-refused", "hook-never-ran"}
GPU = ("--runtime=nvidia", "--env=NVIDIA_VISIBLE_DEVICES=0")


@on(LEGACY + CDI)
def test_doctor_names_the_faulty_containers_and_no_others(boot, setup):
    rig = boot(2, toolkit=setup.toolkit, mig=True)
    rig.sh("chown 0:44 /dev/nvidia[0-9] /dev/nvidiactl; chmod 660 /dev/nvidia[0-9] /dev/nvidiactl")
    rig.sh(f"mkdir /old; cp {libraries.FOLDER}/libnvidia-ml.so.1 /old/libnvidia-ml.so.535.104.05")
    rig.run("ldconfig", "-n", "/old")
    if setup.mode == "cdi":
        rig.toolkit.generate_cdi_spec()
    rig.toolkit.configure(mode=setup.mode)
    run = rig.docker.run
    run(*GPU)
    run(*GPU, "--env=NVIDIA_DRIVER_CAPABILITIES=utility")
    run(*GPU, "--user=1000", "--group-add=44")
    run("--privileged", "--user=1000")
    user = run(*GPU, "--user=1000")
    old = run(*GPU, "--volume=/old:/opt/old", "--env=LD_LIBRARY_PATH=/opt/old")
    no_uvm = run("--device=/dev/nvidia0", "--device=/dev/nvidiactl")
    rig.toolkit.configure(mode=setup.mode, hardened=True)
    refused = run(*GPU)
    expected = {old: "driver-mismatch", no_uvm: "missing-uvm", refused: "toolkit-refused"}
    # Some toolkits add the nodes' groups themselves.
    if rig.run("docker", "exec", user.name, "test", "-w", "/dev/nvidiactl", check=False).returncode:
        expected[user] = "node-permissions"
    assert user in expected or setup.toolkit

    report = Report.printed_by(rig.reconciler("doctor", "--output", "json"))

    assert {(f["container"], f["code"]) for f in report.findings if f["code"] in INSIDE} == {
        (container.id, code) for container, code in expected.items()
    }
    for container, code in expected.items():
        assert report.messages(container)[code].startswith(f"{container.name}: ")
    assert ("--group-add 44" in str(report.findings)) == (user in expected)
