"""Kernel uevents that may mean the driver was loaded or unloaded."""

from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from reconciler.base.threads import imported

_KERNEL_GROUP = 1


def concerns_driver(event: Mapping[str, object]) -> bool:
    # Any module will do: whichever one takes a freed major matters as much as NVIDIA's.
    is_binding = event.get("SUBSYSTEM") == "pci" and event.get("ACTION") in ("bind", "unbind", "remove")
    return is_binding or event.get("SUBSYSTEM") == "module"


def _open_socket() -> Any:
    from pyroute2.netlink.uevent import AsyncUeventSocket, MarshalUevent

    class AnyName(MarshalUevent):  # type: ignore[misc]
        """A network link may have any bytes for a name, and pyroute2 expects UTF-8."""

        def parse(self, data: bytes, *arguments: Any, **keywords: Any) -> Any:
            return super().parse(bytes(data).decode(errors="replace").encode(), *arguments, **keywords)

    socket = AsyncUeventSocket()
    socket.set_marshal(AnyName())
    return socket


async def driver_changes(on_listening: Callable[[], None]) -> AsyncIterator[None]:
    """Raises OSError when the socket cannot be had, or events were lost."""
    await imported("pyroute2")
    socket = _open_socket()
    try:
        await socket.bind(groups=_KERNEL_GROUP)
        on_listening()
        while True:
            async for event in socket.get():
                if concerns_driver(event):
                    yield
    finally:
        socket.close()
