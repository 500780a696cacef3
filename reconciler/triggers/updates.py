"""Warns a v1 repair that an old runc is about to read the list, so that it can stop in time."""

import asyncio
import select
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from inotify_simple import INotify, flags

from reconciler.triggers.cgroups import Place
from reconciler.triggers.pacing import WriterGate

LOOP_TIMEOUT = 1.0  # seconds


class UpdateGuard:
    """runc opens freezer.state a moment before it reads the list, to learn whether the container is paused.

    The guard has an inotify instance of its own, since the event loop would tell a repair too late.
    """

    def __init__(self, mount: str, places: Iterable[Place], is_clear: Callable[[], bool]) -> None:
        """`is_clear` rules out an update that began before the guard's watches did."""
        self._is_clear = is_clear
        self._paths = [
            path
            for hierarchy, cgroup in places
            if hierarchy.version == 1
            for path in (
                f"{mount}/freezer{cgroup}/freezer.state",
                f"{hierarchy.directory(cgroup)}/devices.list",
            )
        ]
        self._inotify: INotify | None = None
        self._poller = select.poll()

    def may_begin(self) -> bool:
        """Starts watching, and returns whether no runc update is under way."""
        with suppress(OSError):  # without inotify, repair anyway
            self._inotify = INotify()
            self._poller.register(self._inotify)
            for path in self._paths:
                with suppress(FileNotFoundError):
                    self._inotify.add_watch(path, flags.OPEN | flags.CLOSE_NOWRITE)
        return self._is_clear()

    def may_go_on(self) -> bool:
        return not self._poller.poll(0)

    def close(self) -> None:
        """Closing inotify takes milliseconds, so this also runs in the repair's thread."""
        if self._inotify:
            self._inotify.close()


class GateCheck:
    """Lets a repair's thread ask whether an update has begun since the gate opened."""

    def __init__(self, gate: WriterGate, read_events: Callable[[], None]) -> None:
        """Make it on the event loop, as the gate opens. `read_events` gives the gate the pending events."""
        self._gate, self._updates = gate, gate.updates
        self._loop, self._read_events = asyncio.get_running_loop(), read_events

    def is_clear(self) -> bool:
        return (
            self._update_gate()
            and self._gate.updates == self._updates
            and not self._gate.may_have_begun(time.monotonic())
        )

    def _update_gate(self) -> bool:
        """A busy event loop has not read its events yet."""
        done = threading.Event()
        try:
            self._loop.call_soon_threadsafe(self._read_events)
            self._loop.call_soon_threadsafe(done.set)
        except RuntimeError:  # the loop has closed
            return False
        return done.wait(LOOP_TIMEOUT)
