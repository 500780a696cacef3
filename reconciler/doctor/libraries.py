"""Which of the driver's libraries the dynamic loader would pick in a container. Nothing is loaded."""

import os
import stat
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from reconciler.core.container import Process
from reconciler.sources.rootfs import Root, root_of

NAMES = ("libnvidia-ml.so", "libcuda.so")
CACHE_LIMIT = 4 << 20
MAX_PLACES = 64  # from LD_LIBRARY_PATH, and again from the cache

_MACHINE = os.uname().machine
_DEFAULT_FOLDERS = (
    f"/lib/{_MACHINE}-linux-gnu",
    f"/usr/lib/{_MACHINE}-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
)
_COMPAT = "/usr/local/cuda/compat"

_ELF = struct.Struct("<4sB13xH")  # the magic, EI_CLASS and e_machine
_ELFCLASS64 = 2
_E_MACHINE = {"x86_64": 62, "aarch64": 183}.get(_MACHINE)

# glibc's dl-cache.h. Up to 2.31 a table in the old format comes first.
_OLD_HEADER, _OLD_MAGIC, _OLD_ENTRY_SIZE = struct.Struct("=11sxI"), b"ld.so-1.7.0", 12
_HEADER, _MAGIC = struct.Struct("=20sI24x"), b"glibc-ld.so.cache1.1"
_ENTRY = struct.Struct("=4xII12x")  # where its name and its path are
_PATH_MAX = 4096


class Library(NamedTuple):
    name: str  # the name that programs ask the loader for
    path: str  # the file that the loader picks, with symlinks resolved
    is_compat: bool = False  # it comes from CUDA's forward-compatibility package


class Libraries(NamedTuple):
    picked: tuple[Library, ...] = ()


def read_libraries(proc: str, init: Process, library_path: str) -> Libraries:
    """`library_path` is its LD_LIBRARY_PATH. Raises GoneError, OSError or UnreadableError."""
    # A relative folder depends on where each process runs.
    first = [folder for folder in library_path.replace(";", ":").split(":") if folder.startswith("/")]
    with root_of(proc, init) as root:
        with root.find("/etc/ld.so.cache") as entry:
            cache = entry.head(CACHE_LIMIT) if entry else b""

        def pick(name: str) -> Library | None:
            places = [f"{folder}/{name}" for folder in first[:MAX_PLACES]]
            places += cached_paths(cache, name)
            return _first(root, name, [*places, *(f"{folder}/{name}" for folder in _DEFAULT_FOLDERS)])

        return Libraries(tuple(filter(None, (pick(f"{name}.1") or pick(name) for name in NAMES))))


def _first(root: Root, name: str, places: Iterable[str]) -> Library | None:
    for place in places:
        with root.find(place) as entry:
            if not entry or not stat.S_ISREG(entry.status.st_mode) or _is_foreign(entry.head(_ELF.size)):
                continue
        # The toolkit may mount a forward-compatibility library beside the driver's.
        with root.find(f"{_COMPAT}/{os.path.basename(entry.path)}") as twin:
            return Library(name, entry.path, is_compat=bool(twin) or "/compat" in entry.path)
    return None


def _is_foreign(header: bytes) -> bool:
    """Whether the library is for another architecture.

    The loader skips those, but stops at other bad files.
    """
    if len(header) < _ELF.size:
        return False
    magic, elf_class, machine = _ELF.unpack(header)
    return bool(magic == b"\x7fELF" and (elf_class, machine) != (_ELFCLASS64, _E_MACHINE))


def cached_paths(cache: bytes, name: str) -> Iterator[str]:
    """The paths that an ld.so.cache gives for a name, in the loader's order. A damaged one gives none."""
    if cache.startswith(_OLD_MAGIC) and len(cache) >= _OLD_HEADER.size:
        end = _OLD_HEADER.size + _OLD_HEADER.unpack_from(cache)[1] * _OLD_ENTRY_SIZE
        cache = cache[end + -end % 8 :]
    if not cache.startswith(_MAGIC) or len(cache) < _HEADER.size:
        return
    end = _HEADER.size + _HEADER.unpack_from(cache)[1] * _ENTRY.size
    if end > len(cache):
        return
    wanted, found = name.encode() + b"\0", 0
    for key, value in _ENTRY.iter_unpack(cache[_HEADER.size : end]):
        if cache.startswith(wanted, key):
            yield os.fsdecode(cache[value : value + _PATH_MAX].partition(b"\0")[0])
            if (found := found + 1) == MAX_PLACES:
                return
