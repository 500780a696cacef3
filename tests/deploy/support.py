"""Paths and small helpers for the tests of deploy/ and packaging/."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.conftest import IN_CI
from tests.rig.image import CHECKOUT
from tests.support import LONG

MONITORING = CHECKOUT / "deploy/monitoring"
KUBERNETES = CHECKOUT / "deploy/kubernetes"
NAME = "gpu-cgroup-reconciler"
UNIT = f"{NAME}.service"
HOME = f"/usr/lib/{NAME}"
CONFIG = f"/etc/{NAME}/reconciler.toml"
HISTORY = f"/var/lib/{NAME}"


def run(*command, **options):
    """Runs a command on the host and returns its output."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600, **options)
    assert done.returncode == 0, f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def long_only(test):
    """Leaves a test out unless LONG_TESTS is set. A skip would fail in CI."""
    test.__test__ = LONG
    return test


def need(program, debian_package):
    if not shutil.which(program):
        (pytest.fail if IN_CI else pytest.skip)(f"needs {program}: apt-get install {debian_package}")


def rpmbuild(spec, target, *options):
    """Packs the files as they are, and leaves the build root in place."""
    with tempfile.TemporaryDirectory() as work:
        Path(work, "package.spec").write_text(spec)
        macros = {
            "_topdir": work,
            "_rpmdir": target.parent,
            "_build_name_fmt": target.name,
            "_binary_payload": "w1.gzdio",
            "_build_id_links": "none",
            "__os_install_post": "%{nil}",
        }
        defines = [f"--define={name} {value}" for name, value in macros.items()]
        run("rpmbuild", "-bb", "--noclean", f"--dbpath={work}", *defines, *options, f"{work}/package.spec")


def unit_property(rig, name):
    return rig.systemctl("show", "--value", f"--property={name}", UNIT)


def service_can_write(rig, directory):
    """Whether a file made in the service's mount namespace shows on the node."""
    mark = f"{directory}/mark"
    rig.run("nsenter", f"--target={unit_property(rig, 'MainPID')}", "--mount", "touch", mark, check=False)
    return rig.run("rm", mark, check=False).returncode == 0
