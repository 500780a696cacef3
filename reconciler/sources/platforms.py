"""Tells which kind of node this is. Only diagnosis and hints depend on the answer."""

import os
from contextlib import suppress

from reconciler.config import Paths
from reconciler.core.platforms import Platform

_FIRST_USER_NAMESPACE = 0xEFFFFFFD  # its inode, which the kernel fixes as PROC_USER_INIT_INO
_SIGNS = {"dxg": Platform.WSL2, "nvgpu": Platform.TEGRA, "nvhost-ctrl-gpu": Platform.TEGRA}


def detect_platform(paths: Paths) -> Platform:
    with suppress(OSError):  # a kernel may have no user namespaces
        if os.stat("/proc/self/ns/user").st_ino != _FIRST_USER_NAMESPACE:
            return Platform.GUEST
    found = (platform for name, platform in _SIGNS.items() if os.path.exists(f"{paths.dev}/{name}"))
    return next(found, Platform.USUAL)
