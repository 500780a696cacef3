"""systemd's D-Bus API: read a unit's device policy, and add to it."""

import asyncio
import os
import re
from collections.abc import Sequence
from typing import Any

from dbus_fast import AuthError, Message, Variant
from dbus_fast.aio import MessageBus

from reconciler.base.errors import UnreadableError, reason
from reconciler.base.health import Health
from reconciler.prevention.policy import Unit
from reconciler.sources.unitfiles import Entry

_NAME = "org.freedesktop.systemd1"
_PATH = "/org/freedesktop/systemd1"
_MANAGER = f"{_NAME}.Manager"
_PROPERTIES = "org.freedesktop.DBus.Properties"
_ABSENT = ("UnknownProperty", "UnknownObject", "UnknownInterface", "InvalidArgs", "NoSuchUnit")
_PARALLEL = 32  # dbus-daemon allows a client 128 calls in flight


class PrivateBus(MessageBus):
    """A connection to systemd's private socket, which needs no dbus-daemon."""

    async def _authenticate(self) -> None:
        """Sends BEGIN before the answer, as systemctl does.

        If BEGIN and the first message arrive in one read, systemd leaves that message in its buffer.
        """
        uid = str(os.geteuid()).encode().hex()
        assert self._sock
        await self._loop.sock_sendall(self._sock, f"\0AUTH EXTERNAL {uid}\r\nBEGIN\r\n".encode())
        if not (answer := await self._auth_readline()).startswith("OK"):
            raise AuthError(f"systemd answered {answer[:40]!r}")


class RefusedError(UnreadableError):
    """systemd answered with an error."""


class Systemd:
    """Connects on first use and again after any failure. Fails only with UnreadableError.

    `private_socket` reaches systemd without dbus-daemon. It is second choice, because systemd sends every
    unit's signals there unasked. While we use it, the source's health still shows the bus's fault.
    """

    def __init__(self, socket: str, private_socket: str, seconds: float, health: Health) -> None:
        self.seconds = seconds
        self.health = health
        self._socket, self._private_socket = socket, private_socket
        self._is_private = False
        self._bus_fault = ""
        self._bus: MessageBus | None = None
        self._version: int | None = None
        self._connecting = asyncio.Lock()
        self._slots = asyncio.Semaphore(_PARALLEL)

    async def version(self, *, fresh: bool = False) -> int:
        if fresh or self._version is None:
            match = re.search(r"[0-9]+", await self._get(_PATH, _MANAGER, "Version", "s") or "")
            if not match:
                raise self.health.failed("systemd does not give its version")
            self._version = int(match[0])
        return self._version

    async def unit(self, name: str) -> Unit | None:
        """None when systemd has no such unit running."""
        path = f"{_PATH}/unit/" + re.sub(r"^[0-9]|[^A-Za-z0-9]", lambda m: f"_{ord(m[0]):02x}", name)
        interface = f"{_NAME}.{name.rpartition('.')[2].capitalize()}"
        cgroup = await self._get(path, interface, "ControlGroup", "s")
        if not cgroup:
            return None
        programs = await self._get(path, interface, "BPFProgram", "a(ss)")
        # The list is read last, so that it is as fresh as possible for a change that follows.
        policy = await self._get(path, interface, "DevicePolicy", "s")
        allow = await self._get(path, interface, "DeviceAllow", "a(ss)")
        if policy is None or allow is None:
            return None
        has_pinned_program = any(kind == "device" for kind, _ in programs or ())
        return Unit(name, cgroup, policy, tuple((entry[0], entry[1]) for entry in allow), has_pinned_program)

    async def allow(self, name: str, entries: Sequence[Entry], *, reset: bool) -> None:
        """Appends entries, or with `reset` makes them the whole list. One call, so one rewrite."""

        values = [[], entries] if reset else [entries]
        properties = [["DeviceAllow", Variant("a(ss)", [list(entry) for entry in value])] for value in values]
        await self._call(_PATH, _MANAGER, "SetUnitProperties", "sba(sv)", [name, True, properties])

    async def set_policy(self, name: str, policy: str) -> None:

        properties = [["DevicePolicy", Variant("s", policy)]]
        await self._call(_PATH, _MANAGER, "SetUnitProperties", "sba(sv)", [name, True, properties])

    async def _get(self, path: str, interface: str, name: str, signature: str) -> Any:
        body = await self._call(path, _PROPERTIES, "Get", "ss", [interface, name], absent=_ABSENT)
        if body and getattr(body[0], "signature", None) != signature:
            raise self.health.failed(f"systemd's {name} is not of the type {signature}")
        self.health.report(self._bus_fault if self._is_private else "")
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

        message = Message(_NAME, path, interface, member, signature=signature, body=body)
        was_private = self._is_private
        try:
            async with asyncio.timeout(self.seconds), self._slots:
                reply = await (await self._connected()).call(message)
        except Exception as error:  # dbus-fast passes on its own, the socket's and EOFError
            socket = self._private_socket if was_private else self._socket
            fault = f"cannot ask systemd at {socket}: {reason(error)}"
            if was_private == self._is_private:
                self._change_socket(fault)
            # A change is never sent twice, because the first may yet arrive.
            if self._is_private and not was_private and member == "Get":
                return await self._call(path, interface, member, signature, body, absent)
            raise self.health.failed(fault) from error
        if not reply.error_name or reply.error_name.endswith(absent):
            return [] if reply.error_name else reply.body
        refusal = RefusedError(
            f"systemd refused {member}: {reply.body[0] if reply.body else reply.error_name}"
        )
        if member == "Get":  # a refused change concerns one unit, and is reported for its container
            self.health.down(str(refusal))
        raise refusal

    async def _connected(self) -> MessageBus:

        async with self._connecting:
            if not self._bus or not self._bus.connected:
                self.close()
                kind, path = (
                    (PrivateBus, self._private_socket) if self._is_private else (MessageBus, self._socket)
                )
                self._bus = kind(bus_address=f"unix:path={path}")
                await self._bus.connect()
            return self._bus

    def prefer_bus(self) -> None:
        """The next call tries dbus-daemon again."""
        self.rest()
        self._is_private = False

    def _change_socket(self, fault: str) -> None:
        self.close()
        self._bus_fault = f"{fault}; using {self._private_socket} meanwhile"
        self._is_private = not self._is_private and os.path.exists(self._private_socket)

    def rest(self) -> None:
        """Call this between bursts of calls."""
        if self._is_private:
            self.close()

    def close(self) -> None:
        bus, self._bus, self._version = self._bus, None, None
        if bus and bus.connected:
            bus.disconnect()
