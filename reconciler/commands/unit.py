"""`reconciler install-unit`: the systemd unit, for installations that are not a package."""

import os
import sys
from pathlib import Path

from reconciler.base.errors import ReconcilerError, reason

NAME = "gpu-cgroup-reconciler.service"
_START = "ExecStart=reconciler run"


def install(directory: str, config: str | None) -> Path:
    package = Path(__file__).resolve().parent.parent
    # A wheel has the unit inside the package; a checkout has it beside.
    source = next(
        path for path in (package / "data" / NAME, package.parent / "systemd" / NAME) if path.exists()
    )
    script = Path(sys.executable).with_name("reconciler")
    command = [str(script)] if script.exists() else [sys.executable, "-m", "reconciler"]
    words = [*command, "run", *(["--config", os.path.abspath(config)] if config else [])]
    target = Path(directory, NAME)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{NAME}.new")
        draft.write_text(source.read_text().replace(_START, "ExecStart=" + " ".join(map(_quoted, words))))
        draft.chmod(0o644)
        draft.replace(target)
    except OSError as error:
        raise ReconcilerError(f"cannot write {target}: {reason(error)}", "Run it as root.") from error
    return target


def _quoted(word: str) -> str:
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"' if set(word) & set(" \t'\"\\") else escaped
