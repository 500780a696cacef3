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

SUITES = {11: "bullseye", 12: "bookworm", 13: "trixie", "sid": "sid"}
SUITE, GLIBC_MINOR = SUITES[12], 36
VENV = "/opt/reconciler"
SITE_PACKAGES = f"{VENV}/site-packages"

# A mirror of sid may be a snapshot, whose index has expired.
APT_OPTIONS = ("--aptopt=Acquire::Check-Valid-Until false",)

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


def python_of(root):
    """The version of a Debian root's Python, such as "3.11"."""
    return (root / "usr/bin/python3").readlink().name.removeprefix("python")


def install_wheels(target, wanted, python, machine):
    """Installs the requirements in `wanted` into a folder, for that version of Python."""
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC_MINOR + 1))]
    options = [f"--platform={tag}_{machine}" for tag in tags]
    options += [f"--python-version={python}", "--only-binary=:all:", "--no-compile", "--quiet"]
    options += [f"--target={target}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *wanted], check=True, umask=0o022)


def make_venv(tree, python, machine):
    """Puts a virtual environment with the product's dependencies in `tree`, for that version of Python."""
    install_wheels(f"{tree}{SITE_PACKAGES}", requirements(), python, machine)
    venv = tree / VENV[1:]
    (venv / "bin").mkdir()
    (venv / "bin/python3").symlink_to("/usr/bin/python3")
    (venv / f"lib/python{python}").mkdir(parents=True)
    (venv / f"lib/python{python}/site-packages").symlink_to("../../site-packages")
    (venv / "pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")


def mirror():
    """The Debian archive that this host's apt uses, or None."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    return next(iter(subprocess.check_output(query, text=True).split()), None)
