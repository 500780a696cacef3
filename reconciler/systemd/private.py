"""A connection to systemd's private socket, which needs no dbus-daemon."""

import os

from dbus_fast import AuthError
from dbus_fast.aio import MessageBus


class PrivateBus(MessageBus):
    async def _authenticate(self) -> None:
        """Sends BEGIN before the answer, as systemctl does.

        If BEGIN and the first message arrive in one read, systemd leaves that message in its buffer.
        """
        uid = str(os.geteuid()).encode().hex()
        assert self._sock
        await self._loop.sock_sendall(self._sock, f"\0AUTH EXTERNAL {uid}\r\nBEGIN\r\n".encode())
        if not (answer := await self._auth_readline()).startswith("OK"):
            raise AuthError(f"systemd answered {answer[:40]!r}")
