"""systemd's D-Bus API: read a unit's device policy, and add to it."""

import asyncio
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from reconciler.base.errors import UnreadableError, reason

if TYPE_CHECKING:
    from dbus_fast.aio import MessageBus

_NAME = "org.freedesktop.systemd1"
_PATH = "/org/freedesktop/systemd1"
_MANAGER = f"{_NAME}.Manager"
_PROPERTIES = "org.freedesktop.DBus.Properties"
_ABSENT = ("UnknownProperty", "UnknownObject", "UnknownInterface", "InvalidArgs", "NoSuchUnit")
_PARALLEL = 32  # dbus-daemon allows a client 128 calls in flight

Entry = tuple[str, str]  # a DeviceAllow= path and its permissions


class RefusedError(UnreadableError):
    """systemd answered, and said no."""


class Unit(NamedTuple):
    name: str
    cgroup: str
    policy: str
    allow: tuple[Entry, ...]
    has_pinned_program: bool = False

    @property
    def filters(self) -> bool:
        return self.policy != "auto" or bool(self.allow)


class Systemd:
    """Connects on first use and again after any failure. Fails only with UnreadableError."""

    def __init__(self, socket: str, seconds: float) -> None:
        self._socket = socket
        self._seconds = seconds
        self._bus: MessageBus | None = None
        self._version: int | None = None
        self._connecting = asyncio.Lock()
        self._turns = asyncio.Semaphore(_PARALLEL)

    async def version(self, *, fresh: bool = False) -> int:
        if fresh or self._version is None:
            match = re.search(r"[0-9]+", await self._get(_PATH, _MANAGER, "Version") or "")
            if not match:
                raise UnreadableError("systemd does not give its version")
            self._version = int(match[0])
        return self._version

    async def unit(self, name: str) -> Unit | None:
        """None when systemd has no such unit running."""
        path = f"{_PATH}/unit/" + re.sub(r"^[0-9]|[^A-Za-z0-9]", lambda m: f"_{ord(m[0]):02x}", name)
        interface = f"{_NAME}.{name.rpartition('.')[2].capitalize()}"
        cgroup = await self._get(path, interface, "ControlGroup")
        if not cgroup:
            return None
        policy = await self._get(path, interface, "DevicePolicy")
        allow = await self._get(path, interface, "DeviceAllow")
        if policy is None or allow is None:
            return None
        unit = Unit(name, cgroup, policy, tuple((entry[0], entry[1]) for entry in allow))
        programs = None if unit.filters else await self._get(path, interface, "BPFProgram")
        return unit._replace(has_pinned_program=any(kind == "device" for kind, _ in programs or ()))

    async def allow(self, name: str, entries: Sequence[Entry], *, reset: bool) -> None:
        """Appends entries, or with `reset` makes them the whole list. One call, so one rewrite."""
        from dbus_fast import Variant

        values = [[], entries] if reset else [entries]
        properties = [["DeviceAllow", Variant("a(ss)", [list(entry) for entry in value])] for value in values]
        await self._call(_PATH, _MANAGER, "SetUnitProperties", "sba(sv)", [name, True, properties])

    async def _get(self, path: str, interface: str, name: str) -> Any:
        body = await self._call(path, _PROPERTIES, "Get", "ss", [interface, name], absent=_ABSENT)
        return body[0].value if body else None

    async def _call(
        self,
        path: str,
        interface: str,
        member: str,
        signature: str,
        body: list[Any],
        absent: tuple[str, ...] = (),
    ) -> list[Any]:
        from dbus_fast import Message

        message = Message(_NAME, path, interface, member, signature=signature, body=body)
        try:
            async with asyncio.timeout(self._seconds), self._turns:
                reply = await (await self._connected()).call(message)
        except Exception as error:  # dbus-fast passes on its own, the socket's and EOFError
            self.close()
            raise UnreadableError(f"cannot ask systemd at {self._socket}: {reason(error)}") from error
        if not reply.error_name:
            return reply.body
        if reply.error_name.endswith(absent):
            return []
        raise RefusedError(f"systemd refused {member}: {reply.body[0] if reply.body else reply.error_name}")

    async def _connected(self) -> "MessageBus":
        from dbus_fast.aio import MessageBus

        async with self._connecting:
            if not self._bus or not self._bus.connected:
                self.close()
                self._bus = MessageBus(bus_address=f"unix:path={self._socket}")
                await self._bus.connect()
            return self._bus

    def close(self) -> None:
        bus, self._bus, self._version = self._bus, None, None
        if bus and bus.connected:
            bus.disconnect()
