"""The driver's libraries: mocks that are compiled on first use."""

import functools
import platform
import subprocess
import tempfile
from pathlib import Path

from .sandbox import HERE
from .standins.driver import VERSION

FOLDER = f"/usr/lib/{platform.machine()}-linux-gnu"
SOURCES = {"libnvidia-ml": "nvml.c", "libcuda": "cuda.c"}


@functools.cache
def _compiled(name):
    with tempfile.TemporaryDirectory() as scratch:
        options = ["-std=gnu11", "-shared", "-fPIC", f'-DVERSION="{VERSION}"', f"-Wl,-soname,{name}.so.1"]
        subprocess.run(
            ["gcc", *options, "-o", f"{scratch}/out", HERE / "standins" / SOURCES[name]], check=True
        )
        return Path(scratch, "out").read_bytes()


def install(rig):
    """The toolkit takes only a library whose name ends in the driver's version."""
    for name in SOURCES:
        rig.path(f"{FOLDER}/{name}.so.{VERSION}").write_bytes(_compiled(name))
    rig.run("ldconfig")
