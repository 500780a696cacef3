"""Changes an LXC container's device rules on cgroup v2 through its monitor process, as `lxc-cgroup` does.

The monitor keeps its BPF program open and replaces it by that descriptor. If we swapped the program for a
copy, the monitor's next change would fail, and devices could no longer be attached or detached.
"""

import errno
import re
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from reconciler.cgroup.directory import Directory
from reconciler.cgroup.recordstore import RecordStore
from reconciler.cgroup.v1 import RecordGrants
from reconciler.cgroup.v2 import V2Layer, V2View
from reconciler.core.devices import ANY, CHAR, OTHER_MINOR, Device, Grant, Request
from reconciler.core.filters import DesiredFilter, Write

TIMEOUT = 2.0  # seconds for each answer

# From LXC's commands.h. A request and a response are both two integers and a pointer.
_LXC_CMD_GET_INIT_PID, _LXC_CMD_ADD_BPF_DEVICE_CGROUP = 4, 14
_MESSAGE = struct.Struct("iiP")
_DEVICE_ITEM = struct.Struct("cii4si")
# What follows in struct device_item: a list head in LXC 5 and later, nothing in 4.0.7, a flag before that.
# The monitor rejects a struct of the wrong size, so we try each.
_DEVICE_ITEM_TAILS = (bytes(20), b"", struct.pack("i", -1))
_UCRED = struct.Struct("iII")
_LISTENING = "00010000"  # in the flags of /proc/net/unix


class _UnixSocket(NamedTuple):
    """A line of /proc/net/unix."""

    kernel_address: str
    references: str
    protocol: str
    flags: str
    type: str
    state: str
    inode: str
    path: str


def possible_names(name: str) -> set[str]:
    """The container names that fit a cgroup's name. LXC appends a number if an old cgroup is in the way."""
    return {name, re.sub(r"-[0-9]+$", "", name)}


class Monitor(NamedTuple):
    """The process that runs one LXC container."""

    name: str
    directory: Directory

    def set_rule(self, grant: Grant, *, allow: bool) -> None:
        """Raises OSError."""
        address = self._address()
        item = _DEVICE_ITEM.pack(b"c", grant.major, grant.minor, b"rwm", allow)
        for tail in _DEVICE_ITEM_TAILS:
            result, _ = _ask(address, _LXC_CMD_ADD_BPF_DEVICE_CGROUP, item + tail)
            if result == 0:
                return
            if result != -errno.EINVAL:
                break
        raise OSError(errno.EIO, "LXC's monitor refused the change")

    def _address(self) -> str:
        """Finds the monitor's socket.

        Any user can bind an abstract name, so the listener must be root and report a pid in this cgroup.
        """
        for address in self._candidates():
            with suppress(OSError):
                result, pid = _ask(address, _LXC_CMD_GET_INIT_PID)
                if result == 0 and self._holds(pid):
                    return address
        raise OSError(
            errno.EHOSTUNREACH,
            f"LXC's monitor of a container named {self.name} does not answer in our network namespace",
        )

    def _holds(self, pid: int) -> bool:
        """We ask the process, because listing the cgroup's children would wake our own watch."""
        with open(f"/proc/{pid}/cgroup", errors="surrogateescape") as lines:
            return any(f"{line.rstrip()}/".startswith(f"0::{self.directory.cgroup}/") for line in lines)

    def _candidates(self) -> list[str]:
        names = "|".join(map(re.escape, possible_names(self.name)))
        # LXC hashes a name that is too long for a socket.
        pattern = re.compile(rf"@(.*/({names})|lxc/[0-9a-f]{{16}})/command")
        with open("/proc/self/net/unix", errors="surrogateescape") as table:
            rows = (line.rstrip("\n").split(maxsplit=7) for line in table)
            named = (_UnixSocket(*row) for row in rows if len(row) == len(_UnixSocket._fields))
            found = {each.path for each in named if each.flags == _LISTENING}
        return ["\0" + address[1:] for address in sorted(found) if pattern.fullmatch(address)]


def _ask(address: str, command: int, data: bytes = b"") -> tuple[int, int]:
    """Sends one command. Returns the response's result and its pointer field, which carries a number."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(TIMEOUT)
        # The monitor asks for credentials only after it accepts, and refuses a request that came without.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        connection.connect(address)
        _, uid, _ = _UCRED.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
        if uid != 0:
            raise OSError(errno.EPERM, "the socket of LXC's monitor belongs to another user")
        connection.sendall(_MESSAGE.pack(command, len(data), 0) + data)
        response = connection.recv(_MESSAGE.size)
    if len(response) < _MESSAGE.size:
        return -errno.EINVAL, 0  # older monitors hang up on a request that they cannot read
    result, _, pointer = _MESSAGE.unpack(response)
    return result, pointer


class SetRule(NamedTuple):
    monitor: Monitor
    grant: Grant
    allow: bool

    @property
    def summary(self) -> str:
        return f"have LXC {'allow' if self.allow else 'withdraw'} {self.grant.rule}"

    def run(self) -> None:
        self.monitor.set_rule(self.grant, allow=self.allow)


class Confirm(NamedTuple):
    """The monitor also reports success for a rule that it ignores, as it does in a list of denials."""

    layer: V2Layer
    devices: list[Device]

    @property
    def summary(self) -> str:
        return f"open {', '.join(device.path for device in self.devices)} through LXC"

    def run(self) -> None:
        view = self.layer.read(DesiredFilter())
        if not all(view.allows(device.request) for device in self.devices):
            raise OSError(errno.EACCES, "a devices.deny rule or another program still denies access")


class LxcLayer(V2Layer):
    def __init__(self, chain: Sequence[Directory], name: str, store: RecordStore) -> None:
        super().__init__(chain, own=True)
        self._monitor = Monitor(name, chain[0])
        self._store = store

    def read(self, desired: DesiredFilter) -> V2View:
        view = super().read(desired)
        if view.has_copies:
            return view  # an earlier release replaced LXC's program, so the monitor can no longer change it
        parts = {each.name: getattr(view, each.name) for each in fields(view)}
        return LxcView(**parts, monitor=self._monitor, store=self._store, layer=self)


@dataclass(frozen=True)
class LxcView(V2View):
    """Our grants become ordinary LXC rules, so only our record says which rules are ours."""

    monitor: Monitor = field(kw_only=True)
    store: RecordStore = field(kw_only=True)
    layer: V2Layer = field(kw_only=True)

    @property
    def is_large(self) -> bool:
        return True  # the monitor may be slow to answer

    def _ended(self) -> dict[Grant, tuple[Grant, ...]]:
        return self.desired.ended(self.store.latest().filter)

    def outlived(self) -> set[Grant]:
        return {grant for grant in self._ended() if self.declares(_request(grant))}

    def plan(self) -> list[Write]:
        """Records new grants, adds them, withdraws ended ones and then forgets those.

        In this order, a crash after any step leaves no rule of ours unrecorded.
        """
        ended = self._ended()
        denied = [d for d in self.desired.needed if not self.allows(d.request) and not self.beyond_reach(d)]
        added = sorted(
            {*self.desired.grants_of(denied), *(grant for rest in ended.values() for grant in rest)}
        )
        writes: list[Write] = [RecordGrants(self.store, dict.fromkeys(added, 0), set())] if added else []
        writes += [SetRule(self.monitor, grant, allow=True) for grant in added]
        writes += [SetRule(self.monitor, grant, allow=False) for grant in sorted(self.outlived())]
        if ended:
            writes.append(RecordGrants(self.store, {}, ended.keys()))
        return [*writes, Confirm(self.layer, denied)] if added else writes


def _request(grant: Grant) -> Request:
    return Request(CHAR, grant.major, OTHER_MINOR if grant.minor == ANY else grant.minor)
