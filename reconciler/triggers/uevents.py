"""Kernel uevents that may mean the driver was loaded or unloaded."""

from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from pyroute2.netlink.uevent import AsyncUeventSocket, MarshalUevent

_KERNEL_GROUP = 1


class _AnyName(MarshalUevent):  # type: ignore[misc]
    """A network link may have any bytes for a name, and pyroute2 expects UTF-8."""

    def parse(self, data: bytes, *arguments: Any, **keywords: Any) -> Any:
        return super().parse(bytes(data).decode(errors="replace").encode(), *arguments, **keywords)


def _concerns_driver(event: Mapping[str, object]) -> bool:
    # Any module counts, because another driver may take a major that NVIDIA's has released.
    is_binding = event.get("SUBSYSTEM") == "pci" and event.get("ACTION") in ("bind", "unbind", "remove")
    return is_binding or event.get("SUBSYSTEM") == "module"


async def driver_changes(on_listening: Callable[[], None]) -> AsyncIterator[None]:
    """Yields for each relevant uevent. Raises OSError if the socket cannot be opened or events were lost."""
    socket = AsyncUeventSocket()
    try:
        socket.set_marshal(_AnyName())
        await socket.bind(groups=_KERNEL_GROUP)
        on_listening()
        while True:
            async for event in socket.get():
                if _concerns_driver(event):
                    yield
    finally:
        socket.close()
