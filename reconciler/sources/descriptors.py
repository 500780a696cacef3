"""The NVIDIA device nodes that processes have open. No link is followed, since its file system could hang."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

# A tenant can create any number of processes and descriptors, so the search is limited.
_MOST_PER_PROCESS, _MOST_IN_ALL = 1024, 32768

_FDINFO = re.compile(rb"^flags:\s*([0-7]+)\nmnt_id:\s*([0-9]+)$", re.MULTILINE)


class Descriptor(NamedTuple):
    pid: int
    path: str  # the tenant can choose this
    mount_id: int  # but not this


def open_nodes(proc: str, pids: Iterable[int]) -> Iterator[Descriptor]:
    """Leaves out O_PATH descriptors, which the device filter does not check."""
    for pid, fd in islice(_descriptors(proc, pids), _MOST_IN_ALL):
        with suppress(OSError):
            if (path := os.readlink(f"{proc}/{pid}/fd/{fd}")).startswith("/dev/nvidia"):
                # One read gives both fields, so a process cannot swap the descriptor between them.
                with open(f"{proc}/{pid}/fdinfo/{fd}", "rb") as file:
                    match = _FDINFO.search(file.read(256))
                if match and not int(match[1], 8) & os.O_PATH:
                    yield Descriptor(pid, path, int(match[2]))


def _descriptors(proc: str, pids: Iterable[int]) -> Iterator[tuple[int, str]]:
    for pid in pids:
        with suppress(OSError), os.scandir(f"{proc}/{pid}/fd") as entries:
            yield from ((pid, entry.name) for entry in islice(entries, _MOST_PER_PROCESS))
