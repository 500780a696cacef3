"""Makes other processes wait to open a cgroup's devices.list, which has no lock of its own.

An open waits for a fanotify group that has a FAN_OPEN_PERM mark on the file. We never answer, because the
kernel allows every waiting open when the group is closed (fanotify(7)). So the lock ends with our process.
Our own opens wait too.
"""

import ctypes
import logging
import os
import threading
from functools import cache

FAN_CLOEXEC = 0x1
FAN_CLASS_CONTENT = 0x4
FAN_MARK_ADD = 0x1
FAN_OPEN_PERM = 0x10000
AT_FDCWD = -100

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fanotify_mark.argtypes = (ctypes.c_int, ctypes.c_uint, ctypes.c_uint64, ctypes.c_int, ctypes.c_char_p)

log = logging.getLogger(__name__)


class ListLock:
    def __init__(self, directory: str) -> None:
        """Takes the lock. Where the kernel refuses fanotify, it warns once and holds nothing."""
        group: int = _libc.fanotify_init(FAN_CLASS_CONTENT | FAN_CLOEXEC, os.O_RDONLY)
        self._groups = [group] if group >= 0 else []
        path = os.fsencode(f"{directory}/devices.list")
        is_held = group >= 0 and _libc.fanotify_mark(group, FAN_MARK_ADD, FAN_OPEN_PERM, AT_FDCWD, path) == 0
        if not is_held and os.path.exists(path):
            _warn(ctypes.get_errno())

    def close(self) -> None:
        """Any thread may call this, also more than once."""
        try:
            group = self._groups.pop()
            # Closing frees the others at once, but then blocks its caller for milliseconds.
            threading.Thread(target=os.close, args=(group,), name="unlock", daemon=True).start()
        except IndexError:
            pass
        except RuntimeError:  # no thread can be started
            os.close(group)


@cache
def _warn(code: int) -> None:
    log.warning(
        "cannot lock a device list with fanotify: %s. An update by runc rc91 to rc95 can fail if it begins "
        "during a repair. Allow the fanotify system calls, or upgrade runc.",
        os.strerror(code),
    )
