"""Runs pip for a machine that may not be this one."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from builder.project import PYTHON, Arch, BuildError


def install(target: Path, arch: Arch, glibc: str, *arguments: str | Path) -> list[dict[str, Any]]:
    """Installs wheels into `target`, and returns what pip's report says of each."""
    minors = range(int(glibc.split(".")[1]), 16, -1)
    tags = [*(f"manylinux_2_{minor}" for minor in minors), "manylinux2014"]
    command = [
        *(sys.executable, "-I", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"),
        *("--root-user-action=ignore", "--no-compile", "--only-binary=:all:", "--report=-"),
        *(f"--platform={tag}_{arch.machine}" for tag in tags),
        *(f"--python-version={PYTHON}", f"--target={target}", *arguments),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"pip failed. Check the network and pip's index. It said:\n{done.stderr.strip()}")
    installed: list[dict[str, Any]] = json.loads(done.stdout)["install"]
    return installed


def name(wheel: dict[str, Any]) -> str:
    """As the locks and the bill of materials spell it."""
    return re.sub(r"[-_.]+", "-", wheel["metadata"]["name"]).lower()


def sha256(wheel: dict[str, Any]) -> str:
    return str(wheel["download_info"]["archive_info"]["hashes"]["sha256"])
