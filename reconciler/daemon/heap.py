"""Keeps glibc's heap from holding memory that the daemon does not use. musl has neither of these calls."""

import asyncio
import ctypes
from contextlib import suppress

TRIM_INTERVAL = 60.0

_M_ARENA_MAX = -8  # see mallopt(3)
_libc = ctypes.CDLL(None)


def share_between_threads() -> None:
    """Each thread would get a heap of its own, and each would stay as large as it has ever been."""
    with suppress(AttributeError):
        _libc.mallopt(_M_ARENA_MAX, 1)


async def keep_trimmed() -> None:
    """Gives back the free pages inside the heap. By itself glibc gives back only those at its top.

    Python reads a file or an attribute into a large block, and then shrinks that. A value that stays where
    the block began leaves a gap too small for the next read, so the heap grows as containers come and go.
    """
    while hasattr(_libc, "malloc_trim"):
        await asyncio.sleep(TRIM_INTERVAL)
        _libc.malloc_trim(ctypes.c_size_t(0))
