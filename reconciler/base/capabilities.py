"""This process's capabilities."""

from contextlib import suppress

_BITS = {"CAP_KILL": 5, "CAP_NET_ADMIN": 12, "CAP_SYS_ADMIN": 21}


def lacking(*names: str) -> list[str]:
    """Those that it is known to lack."""
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"CapEff:"):
                held = int(line.split()[1], 16)
                return [name for name in names if not held >> _BITS[name] & 1]
    return []
