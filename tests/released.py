"""The first release's code, for the tests of upgrading and going back."""

import shutil
import subprocess
from pathlib import Path

import pytest

COMMIT = "7699800"


def unpack(folder, part="reconciler"):
    """Puts its `reconciler` package in the folder, or another part of its tree."""
    if not shutil.which("git"):
        pytest.skip("needs git: apt-get install git")
    checkout = Path(__file__).parent.parent
    git = ["git", "-c", f"safe.directory={checkout}", "-C", checkout]
    archive = subprocess.run([*git, "archive", COMMIT, part], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks commit {COMMIT}")
    Path(folder).mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
