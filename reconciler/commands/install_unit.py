"""`reconciler install-unit`: the systemd unit, for installations that are not a package."""

import os
import re
import shlex
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from reconciler.base.errors import ReconcilerError, reason
from reconciler.base.text import printable
from reconciler.config import Paths, load

NAME = "gpu-cgroup-reconciler.service"
_COMMANDS = {"ExecStart": "run", "ExecReload": "check-config"}
# Older versions lack @system-service, so the unit's system call filter would block nearly everything.
_FILTERING_SYSTEMD = 239
_LINK = f"/etc/systemd/system/multi-user.target.wants/{NAME}"
_RUNTIME_DIRECTORY = "/run/systemd/system"
# Where systemd looks for units, in its order (systemd.unit(5)).
_UNIT_DIRECTORIES = (
    "/etc/systemd/system",
    _RUNTIME_DIRECTORY,
    "/usr/local/lib/systemd/system",
    "/lib/systemd/system",
    "/usr/lib/systemd/system",
)


def install_and_advise(directory: str, config: str | None, *, enable: bool = False) -> str:
    """Installs the unit, and returns the operator's next steps.

    A daemon-reload is what takes GPUs away, so it is advised only if the unit has changed.
    """
    _refuse_if_masked(Path(directory, NAME))
    if enable:
        _refuse_unless_systemd_would_load(directory)
    before = _read(Path(directory, NAME))
    target = install(directory, config)
    if enable:
        _enable(target)
        if not os.path.isdir(_RUNTIME_DIRECTORY):
            return f"{target} is enabled. systemd is not running, so the service starts at the next boot."
        if before is None:
            return f"Wrote and enabled {target}. Start the service with:\n  systemctl start {NAME}"
    if before is None:
        return f"Wrote {target}. Start the service with:\n  systemctl enable --now --no-reload {NAME}"
    restart = f"  systemctl restart {NAME}"
    if not enable:
        restart = f"  systemctl enable --no-reload {NAME}\n{restart}"
    if before == _read(target):
        return f"{target} is up to date. Start this version with:\n{restart}"
    once = shlex.join([*_program(), "once", "--no-dry-run", *_config_option(config)])
    # The first `once` prevents the losses that it can, and the second repairs the rest.
    return (
        f"Changed {target}. To start this version, run these commands when GPU containers can tolerate a "
        "short outage:\n"
        f"  {once}\n  systemctl daemon-reload\n  {once}\n{restart}"
    )


def install(directory: str, config: str | None) -> Path:
    text = _unit(config)
    target = Path(directory, NAME)
    if _read(target) == text:  # systemd treats a newer mtime as a change
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{NAME}.new")
        draft.write_text(text)
        draft.chmod(0o644)
        draft.replace(target)
    except OSError as error:
        hint = "Run the command as root." if os.geteuid() else "Choose a writable directory with --directory."
        raise ReconcilerError(f"cannot write {target}: {reason(error)}", hint) from error
    return target


def _refuse_if_masked(unit: Path) -> None:
    if os.path.realpath(unit) == os.devnull:
        runtime = " --runtime" if unit.is_relative_to("/run") else ""
        raise ReconcilerError(
            f"the service is masked by {printable(str(unit))}",
            f"To use it, first run `systemctl unmask --no-reload{runtime} {NAME}`.",
        )


def _refuse_unless_systemd_would_load(directory: str) -> None:
    """Otherwise systemctl would enable another file than ours, or one that is gone after a reboot."""
    known, wanted = [os.path.realpath(each) for each in _UNIT_DIRECTORIES], os.path.realpath(directory)
    if wanted not in known or wanted == os.path.realpath(_RUNTIME_DIRECTORY):
        raise ReconcilerError(
            f"a unit in {printable(directory)} cannot be enabled, because systemd would not find it at boot",
            "Leave out --directory, or leave out --enable.",
        )
    for each in _UNIT_DIRECTORIES:
        _refuse_if_masked(Path(each, NAME))
    for unit in (Path(each, NAME) for each in known[: known.index(wanted)]):
        if unit.exists():
            raise ReconcilerError(
                f"systemd would load {unit}, and not a unit in {printable(directory)}",
                "Delete that file, or leave out --directory.",
            )


def _enable(unit: Path) -> None:
    # systemctl would keep the link that a removed .deb leaves behind, and a purge would then delete it.
    if os.path.realpath(_LINK) != os.path.realpath(unit):
        with suppress(OSError):  # systemctl reports a directory that it cannot write
            os.unlink(_LINK)
    # With --root, systemctl only makes the link, so it needs no running systemd and cannot reload one.
    command = ["systemctl", "--root=/", "enable", NAME]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ReconcilerError(
            f"{unit} is written but not enabled, because systemctl did not run: {reason(error)}",
            "Check that systemd is installed, and that systemctl is on PATH.",
        ) from error
    if done.returncode:
        raise ReconcilerError(
            f"{unit} is written but not enabled. systemctl said: {' '.join(done.stderr.split())}",
            "Correct that, and run the command again as root.",
        )


def _read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return None


def _unit(config: str | None) -> str:
    package = Path(__file__).resolve().parent.parent
    # A wheel has the unit inside the package. A checkout has it next to the package.
    source = next(
        path for path in (package / "data" / NAME, package.parent / "systemd" / NAME) if path.exists()
    )
    program, *arguments = _program()
    if set(program) & set("'\"\\"):
        raise ReconcilerError(
            f"systemd does not run {printable(program)}, whose path has a quote or a backslash in it",
            "Install the reconciler in another directory.",
        )
    text = source.read_text()
    for key, command in _COMMANDS.items():
        words = [_quoted(program), *map(_argument, [*arguments, command, *_config_option(config)])]
        text = text.replace(f"{key}=reconciler {command}\n", f"{key}={' '.join(words)}\n")
    if _has_old_systemd():
        text = re.sub(r"(?m)^SystemCall.*\n", "", text)
    return text.replace(_history_settings(Paths().history), _history_settings(load(config).paths.history))


def _config_option(config: str | None) -> list[str]:
    return ["--config", os.path.abspath(config)] if config else []


def _program() -> list[str]:
    python = Path(sys.executable)
    # Only the self-contained build has this file. Its launcher hides the host's PYTHON* variables.
    if python.with_name("python3._pth").exists():
        bundle = python.resolve().parents[2]
        _refuse_if_writable(bundle)
        return [str(bundle / "bin/reconciler")]
    script = python.with_name("reconciler")
    return [str(script)] if script.exists() else [sys.executable, "-m", "reconciler"]


def _refuse_if_writable(bundle: Path) -> None:
    for path in (*reversed(bundle.parents), bundle, *bundle.rglob("*")):
        status = path.lstat()
        writers = stat.S_IWOTH | (stat.S_IWGRP if status.st_gid else 0)
        if status.st_uid or (status.st_mode & writers and not stat.S_ISLNK(status.st_mode)):
            raise ReconcilerError(
                f"the service would run as root, but users other than root can change {printable(str(path))}",
                "Unpack the tarball as root, in a directory such as /opt.",
            )


def _has_old_systemd() -> bool:
    try:
        answer = subprocess.run(["systemctl", "--version"], capture_output=True, timeout=10, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return False
    version = re.match(rb"systemd (\d+)", answer.stdout)
    return bool(version and int(version[1]) < _FILTERING_SYSTEMD)


def _history_settings(history: str) -> str:
    lines = [
        f"ExecStartPre=-+/bin/mkdir -p -m 0700 {_argument(history)}",
        f"ReadWritePaths={_quoted('-' + history)}",
    ]
    if any(map(Path(history).is_relative_to, ("/tmp", "/var/tmp"))):
        # PrivateTmp= would hide the directory. An unescaped colon would end the path.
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
