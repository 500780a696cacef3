"""Mounts in a container that is being created, with the flags that libnvidia-container uses."""

import contextlib
import os

from .system import checked, libc

CLONE_NEWNS = 0x20000
RDONLY, NOSUID, NODEV, NOEXEC, REMOUNT, BIND = 1, 2, 4, 8, 32, 4096
NODE = RDONLY | NOSUID | NOEXEC
NODE_FOLDER = NOSUID | NOEXEC
LIBRARY = RDONLY | NOSUID | NODEV
PROC_FILE = RDONLY | NOSUID | NODEV | NOEXEC


class Mounts:
    """Prestart hooks run before pivot_root, so the host's files are still in the container's namespace."""

    def __init__(self, pid, rootfs):
        self._pid, self._rootfs = pid, rootfs
        # In a user namespace, only an id that is mapped there may create files.
        owner = os.stat(f"/proc/{pid}")
        self._owner = owner.st_uid, owner.st_gid

    def bind(self, source, flags, target=None):
        with self._inside():
            path = self._create(target or source, folder=os.path.isdir(source))
            checked(libc.mount(os.fsencode(source), path, None, BIND, None), f"mount {source}")
            checked(libc.mount(None, path, None, BIND | REMOUNT | flags, None), f"remount {source}")

    def tmpfs(self, target):
        with self._inside():
            path = self._create(target, folder=True)
            checked(libc.mount(b"tmpfs", path, b"tmpfs", 0, b"mode=0555"), f"mount {target}")
            flags = BIND | REMOUNT | NOSUID | NODEV | NOEXEC
            checked(libc.mount(None, path, None, flags, None), f"remount {target}")

    def show_driver(self):
        """A real driver would have put /proc/driver/nvidia in the container's procfs."""
        self.tmpfs("/proc/driver")
        with self._inside():
            os.mkdir(f"{self._rootfs}/proc/driver/nvidia")

    def _create(self, target, folder):
        path = self._rootfs + target
        if not os.path.exists(path):
            with self._as_owner() if target.startswith("/dev/") else contextlib.nullcontext():
                os.makedirs(path if folder else os.path.dirname(path), exist_ok=True)
                if not folder:
                    os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o644))
        return os.fsencode(path)

    @contextlib.contextmanager
    def _as_owner(self):
        libc.setfsuid(self._owner[0])
        libc.setfsgid(self._owner[1])
        try:
            yield
        finally:
            libc.setfsuid(0)
            libc.setfsgid(0)

    @contextlib.contextmanager
    def _inside(self):
        with open("/proc/self/ns/mnt") as home, open(f"/proc/{self._pid}/ns/mnt") as container:
            checked(libc.setns(container.fileno(), CLONE_NEWNS), "setns")
            try:
                yield
            finally:
                checked(libc.setns(home.fileno(), CLONE_NEWNS), "setns")
