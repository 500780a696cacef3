"""The programs that a build runs."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from builder import conda
from builder.project import BuildError, native


def run(*command: str | Path, env: Mapping[str, str] | None = None) -> None:
    done = subprocess.run(command, env=os.environ | dict(env or {}), capture_output=True, text=True)
    if done.returncode:
        said = (done.stdout + done.stderr).strip()
        raise BuildError(f"{command[0]} ended with status {done.returncode}. It said:\n{said}")


def fetch(group: str, program: str, scratch: Path) -> Path | None:
    """A program from a group of the conda lock, or None if the lock has none for this machine."""
    if not conda.locked(group, native()):
        return None
    conda.install(group, native(), scratch / group)
    return scratch / group / "bin" / program
