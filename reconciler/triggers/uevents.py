"""Kernel uevents that may mean the driver was loaded or unloaded."""

import importlib.util
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

_KERNEL_GROUP = 1


def concerns_driver(event: Mapping[str, object]) -> bool:
    # Any module will do: whichever one takes a freed major matters as much as NVIDIA's.
    is_binding = event.get("SUBSYSTEM") == "pci" and event.get("ACTION") in ("bind", "unbind", "remove")
    return is_binding or event.get("SUBSYSTEM") == "module"


def _socket_class() -> Any:
    # pyroute2's __init__ imports all of the library, which costs several MiB for good. Leave it unexecuted.
    if "pyroute2" not in sys.modules and (spec := importlib.util.find_spec("pyroute2")):
        sys.modules["pyroute2"] = importlib.util.module_from_spec(spec)
    try:
        from pyroute2.netlink.uevent import AsyncUeventSocket
    except ImportError:  # a release that needs its __init__
        importlib.reload(sys.modules["pyroute2"])
        from pyroute2.netlink.uevent import AsyncUeventSocket
    return AsyncUeventSocket


async def driver_changes(on_listening: Callable[[], None]) -> AsyncIterator[None]:
    """Raises OSError when the socket cannot be had, or events were lost."""
    socket = _socket_class()()
    try:
        await socket.bind(groups=_KERNEL_GROUP)
        on_listening()
        while True:
            async for event in socket.get():
                if concerns_driver(event):
                    yield
    finally:
        socket.close()
