"""inotify on files that are made or replaced by rename, in directories that may come and go."""

import glob
import os
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import product

from inotify_simple import INotify, flags

_ENTRIES = flags.CREATE | flags.DELETE | flags.MOVED_TO | flags.MOVED_FROM | flags.ONLYDIR | flags.MASK_ADD


class FileWatcher:
    def __init__(self, paths: Iterable[str]) -> None:
        """`paths` are globs. Raises OSError if an inotify instance cannot be created."""
        self._folders: dict[str, set[tuple[str, int]]] = {}  # by glob, which many paths have in common
        for path in paths:
            parts = path.split("/")[1:]
            for depth, name in enumerate(parts):
                mask = _ENTRIES | (flags.CLOSE_WRITE if depth == len(parts) - 1 else 0)
                self._folders.setdefault(os.path.join("/", *parts[:depth]), set()).add((name, mask))
        self._inotify = INotify(nonblocking=True)
        self._names: dict[int, set[str]] = {}

    def fileno(self) -> int:
        return int(self._inotify.fileno())

    def arm(self) -> None:
        """Watches every directory on each file's path, for changes to the next component of that path."""
        names: dict[int, set[str]] = {}
        for pattern, entries in self._folders.items():
            for folder, (name, mask) in product(glob.glob(pattern), entries):
                with suppress(OSError):  # the sweep covers what cannot be watched
                    names.setdefault(self._inotify.add_watch(folder, mask), set()).add(name)
        for descriptor in self._names.keys() - names.keys():
            with suppress(OSError):
                self._inotify.rm_watch(descriptor)
        self._names = names

    def has_events(self) -> bool:
        """Whether a file may have changed. The caller then calls `arm`, which may wait for a disk."""
        return any(
            e.mask & flags.Q_OVERFLOW or any(fnmatchcase(e.name, name) for name in self._names.get(e.wd, ()))
            for e in self._inotify.read(timeout=0)
        )

    def close(self) -> None:
        self._inotify.close()
