"""`reconciler install-unit`: the systemd unit, for installations that are not a package."""

import os
import sys
from pathlib import Path

from reconciler.base.errors import ReconcilerError, reason
from reconciler.base.text import printable
from reconciler.config import Paths, load

NAME = "gpu-cgroup-reconciler.service"
_COMMANDS = {"ExecStart": "run", "ExecReload": "check-config"}


def install(directory: str, config: str | None) -> Path:
    text = _unit(config)
    target = Path(directory, NAME)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{NAME}.new")
        draft.write_text(text)
        draft.chmod(0o644)
        draft.replace(target)
    except OSError as error:
        raise ReconcilerError(f"cannot write {target}: {reason(error)}", "Run it as root.") from error
    return target


def _unit(config: str | None) -> str:
    package = Path(__file__).resolve().parent.parent
    # A wheel has the unit inside the package; a checkout has it beside.
    source = next(
        path for path in (package / "data" / NAME, package.parent / "systemd" / NAME) if path.exists()
    )
    script = Path(sys.executable).with_name("reconciler")
    program = _quoted(str(script)) if script.exists() else f"{_quoted(sys.executable)} -m reconciler"
    options = f" --config {_argument(os.path.abspath(config))}" if config else ""
    text = source.read_text()
    for key, command in _COMMANDS.items():
        text = text.replace(f"{key}=reconciler {command}\n", f"{key}={program} {command}{options}\n")
    return text.replace(_history_settings(Paths().history), _history_settings(load(config).paths.history))


def _history_settings(history: str) -> str:
    lines = [
        f"ExecStartPre=-+/bin/mkdir -p -m 0700 {_argument(history)}",
        f"ReadWritePaths={_quoted('-' + history)}",
    ]
    if any(map(Path(history).is_relative_to, ("/tmp", "/var/tmp"))):
        # PrivateTmp= would hide it. A bare colon would end the path.
        lines.append("BindPaths=" + _quoted("-" + history).replace(":", "\\:"))
    return "".join(f"{line}\n" for line in lines)


def _argument(word: str) -> str:
    """systemd expands variables in a command's arguments, and nowhere else."""
    return _quoted(word.replace("$", "$$"))


def _quoted(word: str) -> str:
    if set(word) & set("\n\r"):
        raise ReconcilerError(
            f"a unit cannot name {printable(word)}, which has a line break in it", "Choose another path."
        )
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"' if set(word) & set(" \t'\"\\") else escaped
