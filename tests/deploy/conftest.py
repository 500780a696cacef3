import os
import shutil
import sys
import tomllib

import pytest

from tests.rig.fixtures import *  # noqa: F403
from tests.rig.image import CHECKOUT, root
from tests.support.images import python_of

from .support import run


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A copy of what an installation reads, so that nothing installed can lean on the checkout."""
    copy = tmp_path_factory.mktemp("source")
    for name in ("reconciler", "systemd", "config", "deploy"):
        shutil.copytree(CHECKOUT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, copy)
    return copy


@pytest.fixture(scope="session")
def wheelhouse(tmp_path_factory):
    """Stands in for the package index, which a rig cannot reach. Serves the rig's Python and this one."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"], "pip"]
    folder = tmp_path_factory.mktemp("wheelhouse")
    pythons = {f"{sys.version_info.major}.{sys.version_info.minor}"}
    if os.geteuid() == 0:  # only root can build a rig
        pythons.add(python_of(root()))
    for python in pythons:
        options = [f"--dest={folder}", f"--python-version={python}", "--only-binary=:all:"]
        run(sys.executable, "-m", "pip", "download", *options, *wanted)
    return folder
