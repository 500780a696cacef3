"""Docker 28 and runc 1.3 on cgroup v1 with no systemd, where nothing takes the GPUs away."""

from functools import partial

import pytest

from tests.e2e.steps import docker_update
from tests.rig import GPUS, devices_of

from .checks import check_quiet


@pytest.mark.cgroup_v1
def test_an_update_by_a_current_runc_takes_nothing(boot):
    rig = boot(1, debian="sid")
    container = rig.docker.run("--gpus=device=1")

    report = check_quiet(rig, {container: devices_of(GPUS[1])}, partial(docker_update, rig, container))
    assert rig.sh(f"cat /sys/fs/cgroup/cpu*{container.cgroup}/cpu.shares") == "512"
    assert report.of(container)["needs_reconciler"] is False
