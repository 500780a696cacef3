"""The traces that systemd and runc leave when they rewrite a container's cgroup."""

import glob
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from reconciler.base import children, clock
from reconciler.base.errors import UnreadableError
from reconciler.base.files import MIB, modified_at, read_bytes
from reconciler.base.threads import in_thread
from reconciler.config import Paths
from reconciler.incidents.cause import PropertyChange, Reload
from reconciler.sources.unitfiles import SET_AT_RUN_TIME

# From systemd 250, this file's time is that of the last reload. Unlike a D-Bus call, reading it cannot hang.
_RELOAD_STAMP = "/run/systemd/systemd-units-load"
_RUNC_ROOTS = (
    "/run/containerd/runc/*",
    "/run/docker/runtime-*/*",
    "/run/snap.docker/runtime-*/*",
    "/run/runc",
)
_NEW_RELOAD, _REEXEC = "Reloading...", "Reexecuting."
_STARTS = ("Reloading.", _NEW_RELOAD, _REEXEC)
# A client chooses its own process name. It cannot forge the unit, because a quote always follows the name.
_REQUEST = re.compile(
    r"Re(?:load|exec)\w* requested from client PID (\d+)(?: \('(.*?)'\))?(?: \(unit ([\w:.@\\-]+)\))?\.*",
    re.S,
)
_MOST_ENTRIES = 500
# The library's name tells which systemd is running, even if a newer one is installed.
_SYSTEMD_LIBRARY = re.compile(rb"/libsystemd-shared-([0-9]+)")
# After a reload these rewrite a unit's cgroup only when another unit in its slice starts, stops or changes.
_DEFERRING_VERSIONS = (256, 257)


class Caller(NamedTuple):
    client: str
    unit: str | None


class _Entry(NamedTuple):
    unix_time: float
    message: str
    monotonic: float | None


def last_reload(paths: Paths) -> Reload | None:
    unix_time = modified_at(paths.on_host(_RELOAD_STAMP))
    return Reload(unix_time, may_be_deferred=_defers_reloads(paths)) if unix_time else None


def _defers_reloads(paths: Paths) -> bool:
    try:
        match = _SYSTEMD_LIBRARY.search(read_bytes(f"{paths.proc}/1/maps", MIB))
    except (OSError, UnreadableError):
        return False
    return bool(match and int(match[1]) in _DEFERRING_VERSIONS)


def property_changes(paths: Paths, cgroup: str) -> list[PropertyChange]:
    """systemd keeps each property that is set at run time in a drop-in of its own (unit_write_setting)."""
    found = []
    for unit in cgroup.split("/"):
        if not unit.endswith((".slice", ".scope", ".service")):
            continue
        # Other properties of a slice leave the filters below it alone.
        pattern = "50-Device*.conf" if unit.endswith(".slice") else "50-*.conf"
        for folder in SET_AT_RUN_TIME:
            for path in glob.glob(f"{glob.escape(paths.on_host(f'{folder}/{unit}.d'))}/{pattern}"):
                if unix_time := modified_at(path):
                    name = os.path.basename(path).removeprefix("50-").removesuffix(".conf")
                    found.append(PropertyChange(unix_time, unit, name))
    return found


def runc_saved_at(paths: Paths, container_id: str) -> float | None:
    for root in _RUNC_ROOTS if container_id.isalnum() else ():
        for path in glob.glob(f"{glob.escape(paths.on_host(''))}{root}/{container_id}/state.json"):
            if unix_time := modified_at(path):
                return unix_time
    return None


async def logged_reloads(paths: Paths, since: float, seconds: float) -> list[Reload]:
    """The reloads that the journal has for this boot. Raises UnreadableError."""
    matches = [f"--since=@{int(since)}", *(f"MESSAGE={message}" for message in _STARTS)]
    may_be_deferred = await in_thread(partial(_defers_reloads, paths))
    suspended = clock.since_boot() - time.monotonic()
    return [
        Reload(
            unix_time,
            is_reexec=message == _REEXEC,
            may_name_caller=message in (_NEW_RELOAD, _REEXEC),
            may_be_deferred=may_be_deferred,
            since_boot=monotonic and monotonic + suspended,
        )
        for unix_time, message, monotonic in await _journal(paths, matches, seconds)
    ]


async def caller_of(paths: Paths, reload: Reload, seconds: float) -> Caller | None:
    """From systemd 253, the journal names the process that asked for a reload. Raises UnreadableError."""
    logged = reload._replace(at=reload.at - reload.step)
    window = [f"--since=@{int(logged.at) - 2}", f"--until=@{int(logged.at) + 2}"]
    return requester([entry[:2] for entry in await _journal(paths, window, seconds)], logged)


def requester(entries: list[tuple[float, str]], reload: Reload) -> Caller | None:
    """The last request before the reload began, unless an earlier reload answered that one."""
    caller = None
    for unix_time, message in entries:
        if unix_time >= reload.at:
            break
        if message in _STARTS:
            caller = None
        elif match := _REQUEST.fullmatch(message):
            caller = Caller(f"{match[2]} (PID {match[1]})" if match[2] else f"PID {match[1]}", match[3])
    return caller


async def _journal(paths: Paths, arguments: list[str], seconds: float) -> list[_Entry]:
    """The messages of systemd itself. journald sets _PID, so no other process can forge one."""
    command = ["journalctl", "--quiet", "--boot", "--output=json", f"--lines={_MOST_ENTRIES}", "_PID=1"]
    root = [f"--root={paths.root}"] if paths.root != "/" else []
    try:
        output = await children.output([*command, *root, *arguments], seconds)
    except UnreadableError as error:
        raise UnreadableError(f"cannot read the journal: {error}") from error
    return sorted(_entries(output), key=lambda entry: entry.unix_time)


def _entries(output: bytes) -> Iterator[_Entry]:
    for line in output.splitlines():
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            entry = json.loads(line)
            stamp = entry.get("_SOURCE_REALTIME_TIMESTAMP") or entry["__REALTIME_TIMESTAMP"]
            # The other two times are those at which journald received the line.
            monotonic = entry.get("__MONOTONIC_TIMESTAMP")
            delay = int(entry["__REALTIME_TIMESTAMP"]) - int(stamp)
            if isinstance(entry["MESSAGE"], str):
                yield _Entry(int(stamp) / 1e6, entry["MESSAGE"], monotonic and (int(monotonic) - delay) / 1e6)
