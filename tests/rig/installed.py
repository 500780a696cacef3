"""Finds installed copies of NVIDIA's real software, in the folder that REAL_NVIDIA names.

toolkit-VERSION/usr/bin    nvidia-container-runtime, nvidia-container-runtime-hook,
                           nvidia-container-cli, nvidia-ctk and nvidia-cdi-hook
toolkit-VERSION/usr/lib    libnvidia-container.so.1 and libnvidia-container-go.so.1, at any depth
device-plugin/usr/bin      nvidia-device-plugin
"""

import os
from pathlib import Path

from .sandbox import Unsupported

VARIABLE = "REAL_NVIDIA"


def _find(name, *patterns):
    if not os.environ.get(VARIABLE):
        raise Unsupported(f"needs NVIDIA's {name}: set {VARIABLE} to a folder with an installed copy")
    folder = Path(os.environ[VARIABLE])
    assert folder.is_dir(), f"{VARIABLE} names {folder}, which is not a folder"
    found = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_dir())
    if not found:
        raise Unsupported(f"needs NVIDIA's {name}: {folder} has no {patterns[0]}")
    return found[-1]


def toolkit(version):
    """The version may leave out the patch level."""
    return _find(f"toolkit {version}", f"toolkit-{version}", f"toolkit-{version}.*")


def device_plugin():
    return _find("device plugin", "device-plugin") / "usr/bin/nvidia-device-plugin"
