"""Names, places and targets. The bootstrap imports this too, so it must run on Python 3.9."""

from __future__ import annotations

import platform
from pathlib import Path
from typing import NamedTuple

PACKAGING = Path(__file__).resolve().parent.parent
CHECKOUT = PACKAGING.parent
LOCKS = PACKAGING / "locks"
BUILD = CHECKOUT / "build"

NAME = "gpu-cgroup-reconciler"
SUMMARY = "Gives running containers their NVIDIA GPUs back"
DESCRIPTION = """\
Repairs the device cgroup of a container that lost its GPUs to systemctl
daemon-reload or a resource update, without restarting it."""

# Where the packages and the image keep the bundle.
HOME = f"/usr/lib/{NAME}"
PYTHON = "3.13"
# The oldest glibc that the bundle runs on: that of CentOS 7.
GLIBC = "2.17"


class BuildError(Exception):
    """Its text names the cause and the fix."""


class Arch(NamedTuple):
    name: str  # as Debian and OCI call it
    machine: str  # as the kernel, rpm and wheels do
    conda: str
    loader: str


ARCHES = {
    "amd64": Arch("amd64", "x86_64", "linux-64", "/lib64/ld-linux-x86-64.so.2"),
    "arm64": Arch("arm64", "aarch64", "linux-aarch64", "/lib/ld-linux-aarch64.so.1"),
}


def native() -> Arch:
    for arch in ARCHES.values():
        if (platform.system(), platform.machine()) == ("Linux", arch.machine):
            return arch
    raise BuildError(
        f"this is {platform.system()} on {platform.machine()}. Build on Linux, on x86-64 or arm64."
    )
