"""Kernel uevents that may mean the driver was loaded or unloaded."""

import gc
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from functools import cache
from typing import Any

from reconciler.base.threads import IMPORT_LOCK, in_thread

_KERNEL_GROUP = 1
_OTHER_FAMILIES = ("devlink", "diag", "event", "generic", "nfnetlink", "nl80211", "rtnl", "taskstats")


def concerns_driver(event: Mapping[str, object]) -> bool:
    # Any module counts, because another driver may take a major that NVIDIA's has released.
    is_binding = event.get("SUBSYSTEM") == "pci" and event.get("ACTION") in ("bind", "unbind", "remove")
    return is_binding or event.get("SUBSYSTEM") == "module"


@cache
def load() -> Callable[[], Any]:
    """Imports pyroute2, which is slow, and returns a function that opens a socket. Raises ImportError."""
    with IMPORT_LOCK:
        is_ours_alone = "pyroute2" not in sys.modules
        from pyroute2.netlink.uevent import AsyncUeventSocket, MarshalUevent

        if is_ours_alone:
            _release_unused_modules()

    class AnyName(MarshalUevent):  # type: ignore[misc]
        """A network link may have any bytes for a name, and pyroute2 expects UTF-8."""

        def parse(self, data: bytes, *arguments: Any, **keywords: Any) -> Any:
            return super().parse(bytes(data).decode(errors="replace").encode(), *arguments, **keywords)

    def open_socket() -> Any:
        socket = AsyncUeventSocket()
        socket.set_marshal(AnyName())
        return socket

    return open_socket


def _release_unused_modules() -> None:
    """Frees most of the 160 modules that pyroute2 loads. Our two classes keep the ones that they need."""
    for family in _OTHER_FAMILIES:
        vars(sys.modules["pyroute2.netlink"]).pop(family, None)
    for name in [name for name in list(sys.modules) if name.partition(".")[0] == "pyroute2"]:
        del sys.modules[name]
    gc.collect()


async def driver_changes(on_listening: Callable[[], None]) -> AsyncIterator[None]:
    """Yields for each relevant uevent. Raises OSError if the socket cannot be opened or events were lost."""
    socket = (await in_thread(load))()
    try:
        await socket.bind(groups=_KERNEL_GROUP)
        on_listening()
        while True:
            async for event in socket.get():
                if concerns_driver(event):
                    yield
    finally:
        socket.close()
