"""Seconds since boot: the clock of process start times and BPF load times, which nobody can set."""

import time
from datetime import UTC, datetime


def since_boot(monotonic: float | None = None) -> float:
    """Now, or a moment that `time.monotonic` gave."""
    now = time.clock_gettime(time.CLOCK_BOOTTIME)
    return now if monotonic is None else now - (time.monotonic() - monotonic)


def booted_at() -> float:
    """The Unix time of the boot, by today's clock."""
    return time.time() - since_boot()


def rfc3339(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
