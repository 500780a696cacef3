"""Paths and small helpers for the tests of deploy/ and packaging/."""

import os
import shutil
import subprocess

import pytest

from tests.conftest import IN_CI
from tests.rig.image import CHECKOUT

MONITORING = CHECKOUT / "deploy/monitoring"
KUBERNETES = CHECKOUT / "deploy/kubernetes"
UNIT = "gpu-cgroup-reconciler.service"
HISTORY = "/var/lib/gpu-cgroup-reconciler"


def run(*command, **options):
    """Runs a command on the host and returns its output."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600, **options)
    assert done.returncode == 0, f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def need(program, debian_package):
    if not shutil.which(program):
        (pytest.fail if IN_CI else pytest.skip)(f"needs {program}: apt-get install {debian_package}")


def unit_property(rig, name):
    return rig.systemctl("show", "--value", f"--property={name}", UNIT)


def service_can_write(rig, directory):
    """Whether a file made in the service's mount namespace shows on the node."""
    mark = f"{directory}/mark"
    rig.run("nsenter", f"--target={unit_property(rig, 'MainPID')}", "--mount", "touch", mark, check=False)
    return rig.run("rm", mark, check=False).returncode == 0
