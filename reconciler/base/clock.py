"""Times in seconds since boot, and their formatting.

Process start times and BPF load times use this clock, and setting the system time does not change it.
"""

import time
from datetime import UTC, datetime
from math import inf

FILE_LAG = 0.01  # file times come from a clock that advances once a tick
STEP = 1.0  # seconds; two readings that differ by more show that the system time has been set


def since_boot(monotonic: float | None = None) -> float:
    """The current time since boot, or a `time.monotonic` value converted to it."""
    now = time.clock_gettime(time.CLOCK_BOOTTIME)
    return now if monotonic is None else now - (time.monotonic() - monotonic)


def booted_at() -> float:
    """The Unix time of the boot, according to the current system time."""
    return time.time() - since_boot()


def rfc3339(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def local_time(moment: str) -> str:
    """Tables give local times, as journalctl does."""
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M:%S}"


def duration(seconds: float) -> str:
    for limit, unit, length in ((1, "ms", 0.001), (120, "s", 1), (7200, "min", 60), (172800, "h", 3600)):
        if seconds < limit:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds / 86400:.1f} days"


def duration_between(shortest: float, longest: float) -> str:
    least = duration(shortest)
    if longest == inf:
        return f"{least} or more"
    return least if duration(longest) == least else f"{least} to {duration(longest)}"
