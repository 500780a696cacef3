"""The DeviceAllow= lists that D-Bus does not show: the one that a scope started with, and the saved one."""

import glob
import os
import re
from contextlib import suppress
from math import inf

from reconciler.base.errors import UnreadableError
from reconciler.base.files import MIB, modified_at, read_text
from reconciler.config import Paths
from reconciler.core.container import Spec

Entry = tuple[str, str]  # a DeviceAllow= path and its permissions

_TRANSIENT = ("/run/systemd/transient", "/run/systemd/system")  # the second is for systemd before 230
# Where systemd saves a property that is set at run time.
SET_AT_RUN_TIME = (*_TRANSIENT, "/run/systemd/system.control", "/etc/systemd/system.control")
_DROP_INS = ("/etc/systemd/system", "/run/systemd/system", "/usr/lib/systemd/system")
_ASSIGNMENT = re.compile(r"^DeviceAllow=(\S*) ?(\w*)$", re.MULTILINE)
_ENTRY = re.compile(r"^\s*DeviceAllow\s*=\s*(/\S+)(?:[ \t]+(?=\w*r)(?=\w*w)\w+)?\s*$", re.MULTILINE)


def has_systemd(paths: Paths) -> bool:
    return os.path.isdir(paths.on_host("/run/systemd/system"))


def first_lists(
    paths: Paths, cgroup: str, spec: Spec, created_at: float | None
) -> tuple[frozenset[str], ...]:
    """Two readings of the paths that it allowed for rw, or none if it is not a scope.

    runc's list is in a drop-in that each later change overwrites, so that counts only if it is no newer than
    the file time `created_at`. The other reading has the spec's devices that /dev/char links to: runc 1.1.3
    to 1.1.6, and systemd before 240, drop the rest.
    """
    name = os.path.basename(cgroup)
    places = (paths.on_host(f"{folder}/{name}") for folder in _TRANSIENT if name.endswith(".scope"))
    if not (unit := next(filter(os.path.exists, places), None)):
        return ()
    # Drop-ins such as docker-.scope.d apply to every scope with that prefix.
    kinds = ["scope", *(f"{name[: dash.end()]}.scope" for dash in re.finditer("-", name))]
    folders = (paths.on_host(f"{top}/{kind}.d") for top in _DROP_INS for kind in kinds)
    drop_ins = (glob.glob(f"{glob.escape(folder)}/*.conf") for folder in filter(os.path.isdir, folders))
    fixed = _listed(unit).union(*(_listed(file) for files in drop_ins for file in files))

    runcs = f"{unit}.d/50-DeviceAllow.conf"
    is_first = (modified_at(runcs) or inf) <= (created_at or 0)
    links = (f"/char/{node.major}:{node.minor}" for node in spec.nodes)
    linked = {f"/dev{link}" for link in links if os.path.lexists(paths.dev + link)}
    return (fixed | _listed(runcs) if is_first else fixed), fixed | linked


def saved_entries(paths: Paths, unit: str) -> tuple[Entry, ...] | None:
    """The DeviceAllow= list that the scope's files give it at the next reload. None if we cannot see them.

    systemd reports success for a change that it could not save, as when /run is full.
    """
    files = [paths.on_host(f"{folder}/{unit}") for folder in _TRANSIENT]
    if not any(map(os.path.exists, files)):
        return None
    entries: dict[str, str] = {}
    for file in (*files, *(f"{each}.d/50-DeviceAllow.conf" for each in files)):
        with suppress(OSError, UnreadableError):
            for path, access in _ASSIGNMENT.findall(read_text(file, MIB)):
                entries = entries | {path: access or "rwm"} if path else {}
    return tuple(entries.items())


def _listed(file: str) -> frozenset[str]:
    with suppress(OSError, UnreadableError):
        return frozenset(_ENTRY.findall(read_text(file, MIB)))
    return frozenset()
