"""What `packaging/build` makes of this checkout, built once for each state of the source."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from .images import CACHE, CHECKOUT

SOURCES = ("packaging", "reconciler", "systemd", "config", "docs", "deploy")
SUFFIXES = {"deb": ".deb", "rpm": ".rpm", "tar": ".tar.gz", "image": ".image.tar", "sbom": ".cdx.json"}
# Another checkout may still be using an older build.
KEPT_SECONDS = 3600


def _fingerprint():
    files = [path for name in SOURCES for path in (CHECKOUT / name).rglob("*") if path.is_file()]
    digest = hashlib.sha256()
    for path in sorted([*files, CHECKOUT / "pyproject.toml", *CHECKOUT.glob("*.md")]):
        if "__pycache__" not in path.parts:
            digest.update(f"{path.relative_to(CHECKOUT)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def built(arch="amd64"):
    """The folder with every format for "amd64" or "arm64". Do not write in it."""
    cache = CACHE / "packages" if os.geteuid() == 0 else CHECKOUT / "build/packages"
    cache.mkdir(parents=True, exist_ok=True)
    folder = cache / f"{arch}-{_fingerprint()}"
    with open(cache / f"{arch}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            for old in cache.glob(f"{arch}-*/"):
                if old.stat().st_mtime < time.time() - KEPT_SECONDS:
                    shutil.rmtree(old)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                draft = Path(scratch, "dist")
                # The strictest umask, which must not reach the files.
                command = [CHECKOUT / "packaging/build", f"--arch={arch}", f"--output={draft}"]
                done = subprocess.run(command, umask=0o077, capture_output=True, text=True)
                assert done.returncode == 0, f"packaging/build failed:\n{done.stdout}{done.stderr}"
                draft.rename(folder)
        folder.touch()
    return folder


def artifact(kind, arch="amd64"):
    """One file of `built`, by its key in SUFFIXES."""
    (file,) = built(arch).glob(f"*{SUFFIXES[kind]}")
    return file
