"""Programs from conda-forge, fetched on first use and cached."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from tests.support import images

CACHE = images.CACHE if os.geteuid() == 0 else Path.home() / ".cache" / images.CACHE.name


class NoMicromamba(Exception):
    pass


def programs(*packages):
    """The directory that has the programs of these NAME=VERSION packages. They must need no library."""
    prefix = CACHE / f"conda-{hashlib.sha256(' '.join(packages).encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(prefix.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not prefix.exists():
            partial = prefix.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            _install(partial, packages)
            partial.rename(prefix)
    return prefix / "bin"


def _install(prefix, packages):
    if not shutil.which("micromamba"):
        raise NoMicromamba(f"needs micromamba on PATH, to fetch {', '.join(packages)} from conda-forge")
    options = ("--quiet", "--yes", "--no-deps", "--override-channels", "--channel=conda-forge")
    command = ["micromamba", "create", *options, f"--prefix={prefix}", *packages]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
