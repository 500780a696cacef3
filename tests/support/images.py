"""What the rig's root and the guest's disk are both built from."""

import fcntl
import hashlib
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path("/var/cache/gpu-cgroup-reconciler-tests")

SUITE, PYTHON, GLIBC_MINOR = "bookworm", "3.11", 36
VENV = "/opt/reconciler"
SITE_PACKAGES = f"{VENV}/lib/python{PYTHON}/site-packages"

# Both copy these into /opt/rig.
GUEST_MODULES = sorted(Path(__file__).with_name("guest").glob("[!_]*.py"))


def cached(kind, key, build, cache=CACHE):
    """The folder that `build` fills, made once for each `key`."""
    folder = cache / f"{kind}-{hashlib.sha256(' '.join(key).encode()).hexdigest()[:12]}"
    cache.mkdir(parents=True, exist_ok=True)
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            build(partial)
            partial.rename(folder)
    return folder


def requirements():
    return tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]


def pip_install(root, machine):
    """The command that puts the product's dependencies below `root`, as wheels for the image's Python."""
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC_MINOR + 1))]
    options = [f"--platform={tag}_{machine}" for tag in tags]
    options += [f"--python-version={PYTHON}", "--only-binary=:all:", "--no-compile", "--quiet"]
    target = f"--target={root}{SITE_PACKAGES}"
    return [sys.executable, "-m", "pip", "install", *options, target, *requirements()]


def mirror():
    """The Debian archive that this host's apt uses, or None."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    return next(iter(subprocess.check_output(query, text=True).split()), None)
