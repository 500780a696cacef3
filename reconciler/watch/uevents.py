"""Kernel uevents that may mean the driver was loaded or unloaded."""

from collections.abc import AsyncIterator, Callable, Mapping

_KERNEL_GROUP = 1


def concerns_driver(event: Mapping[str, object]) -> bool:
    # Any module will do: whichever one takes a freed major matters as much as NVIDIA's.
    is_binding = event.get("SUBSYSTEM") == "pci" and event.get("ACTION") in ("bind", "unbind", "remove")
    return is_binding or event.get("SUBSYSTEM") == "module"


async def driver_changes(on_listening: Callable[[], None]) -> AsyncIterator[None]:
    """Raises OSError when the socket cannot be had, or events were lost."""
    from pyroute2.netlink.uevent import AsyncUeventSocket

    socket = AsyncUeventSocket()
    try:
        await socket.bind(groups=_KERNEL_GROUP)
        on_listening()
        while True:
            async for event in socket.get():
                if concerns_driver(event):
                    yield
    finally:
        socket.close()
