"""The code of earlier releases, for the tests of upgrading and for the benchmarks."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import patches
from tests.support.images import cached, install_wheels

COMMIT = "7699800"  # 0.1.0
LATEST = "e27c282"  # 0.2.0
# It asks Docker with this library, which the checkout does not install.
ONLY_IN_LATEST = ["h11"]


def unpack(folder, part="reconciler", commit=COMMIT):
    """Puts its `reconciler` package in the folder, or another part of its tree."""
    if not shutil.which("git"):
        pytest.skip("needs git: apt-get install git")
    checkout = Path(__file__).parent.parent
    git = ["git", "-c", f"safe.directory={checkout}", "-C", checkout]
    archive = subprocess.run([*git, "archive", commit, part], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks commit {commit}")
    Path(folder).mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    if (commit, part) == (LATEST, "reconciler"):
        shutil.copytree(cached("libraries", ONLY_IN_LATEST, _install), folder, dirs_exist_ok=True)


def _install(target):
    install_wheels(target, ONLY_IN_LATEST, "3.11", platform.machine())


def running(folder, commit):
    """The patch that makes a command run that release, which it puts in the folder."""
    unpack(folder, commit=commit)
    return patches.from_folder(folder)
