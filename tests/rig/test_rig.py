"""The rig itself: a test of a repair means nothing unless the stand-ins and the prober are right."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from . import CONTROL, GPUS, MODESET, devices_of, paused, wait_until
from .fixtures import *  # noqa: F403
from .image import CHECKOUT

pytestmark = pytest.mark.kernel


def leftovers(name):
    found = subprocess.run(["find", "/sys/fs/cgroup", "-type", "d", "-name", name], capture_output=True)
    return found.stdout.split()


@pytest.mark.parametrize("version", [1, 2])
def test_the_prober_agrees_with_a_real_open(boot, version):
    rig = boot(version, product=False)
    container = rig.docker.run("--gpus=device=0")
    assert container.allowed() == devices_of(GPUS[0])

    def error(script):
        return rig.run("docker", "exec", container.id, "sh", "-c", script, check=False).stderr

    assert "No such device or address" in error(f"true <>{GPUS[0].path}")
    assert "not permitted" in error(f"mknod /dev/other c 195 {GPUS[1].minor} && true <>/dev/other")
    with container.watching([GPUS[0].number, GPUS[1].number]) as tally:
        rig.run("true")
    assert tally.allowed == tally.denied == tally.rounds > 0

    for _ in range(200):
        with container.watching([CONTROL]):
            pass
        assert container.allowed([CONTROL]) == {CONTROL}


def test_the_hook_reads_the_variables(boot):
    rig = boot(product=False)
    cases = [
        ([f"NVIDIA_VISIBLE_DEVICES={GPUS[1].uuid.upper()},{GPUS[2].bus}"], devices_of(GPUS[1], GPUS[2])),
        (["NVIDIA_VISIBLE_DEVICES=none", "NVIDIA_DRIVER_CAPABILITIES=display"], {CONTROL, MODESET}),
        (["NVIDIA_VISIBLE_DEVICES=void"], set()),
        (["CUDA_VERSION=8.0"], devices_of(*GPUS) | {MODESET}),
    ]
    for variables, expected in cases:
        container = rig.docker.run("--runtime=nvidia", *(f"--env={variable}" for variable in variables))
        assert container.allowed() == expected, variables


def test_systemd_254_takes_the_gpus_and_names_who_asked_for_the_reload(boot):
    rig = boot(systemd=254, product=False)
    assert rig.systemctl("show", "--property=Version", "--value").startswith("254")
    container = rig.docker.run("--gpus=device=0")
    assert container.allowed() == devices_of(GPUS[0])
    rig.run("systemd-run", "--wait", "--unit=culprit", "systemctl", "daemon-reload")
    rig.settle()
    assert container.allowed() == set()

    def journal():
        return rig.sh("journalctl --output=cat _PID=1")

    line = r"Reloading requested from client PID \d+ .*\(unit culprit\.service\)"
    wait_until(lambda: re.search(line, journal()), journal)


@pytest.mark.cgroup_v1
def test_the_driver_can_move_and_go(boot):
    rig = boot(1, product=False)
    rig.load_driver(uvm_major=505)
    assert rig.sh("grep nvidia-uvm /proc/devices; stat -c %Hr /dev/nvidia-uvm") == "505 nvidia-uvm\n505"
    rig.unload_driver()
    assert "nvidia" not in rig.sh("cat /proc/devices; ls /dev /proc/driver")


@pytest.mark.cgroup_v1
def test_a_folder_can_be_shared(boot, tmp_path):
    rig = boot(1, product=False, share={tmp_path: "/share"})
    rig.write("/share/note", "from inside")
    assert (tmp_path / "note").read_text() == "from inside"
    assert rig.run("sh", "-c", "command -v reconciler", check=False).returncode != 0


@pytest.mark.cgroup_v1
def test_stopped_and_frozen_processes_do_not_outlive_the_rig(boot):
    rig = boot(1, product=False)
    rig.docker("pause", rig.docker.run().id)
    assert leftovers(rig.name)
    with paused(rig.docker.process):
        rig.close()
    assert not leftovers(rig.name)


@pytest.mark.cgroup_v2
def test_a_killed_test_run_leaves_nothing():
    script = (
        "from tests.rig import Rig; rig = Rig(product=False); rig.docker.run(); "
        "print(rig.name, rig.init_pid); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", script], cwd=CHECKOUT, **pipes) as run:
        name, init = run.stdout.readline().split()
        assert leftovers(name)
        run.kill()
    wait_until(lambda: not leftovers(name) and not Path(f"/proc/{init}").exists(), "the rig to go")
