"""The read-only layers of a rig, built on first use and cached."""

import platform
import shutil
import subprocess
import tempfile

from tests.support.images import (
    APT_OPTIONS,
    CACHE,
    CHECKOUT,
    SITE_PACKAGES,
    SUITE,
    SUITES,
    VENV,
    cached,
    make_venv,
    mirror,
    python_of,
    requirements,
)

__all__ = [
    "CACHE",
    "CHECKOUT",
    "SITE_PACKAGES",
    "VENV",
    "bare_root",
    "cached",
    "dependencies",
    "old_root",
    "root",
    "runc_rc93",
    "systemd_247",
    "systemd_254",
]

PACKAGES = (
    "busybox-static",
    "containerd",
    "curl",
    "dbus",
    "dnf",
    "docker.io",
    "iproute2",
    "podman",
    "procps",
    "python3",
    "python3-apt",
    "rpm",
    "runc",
    "systemd",
)

# Debian 13 and sid have the current engines and the system containers. Podman 5 cannot run in a rig.
ONLY_ON_12 = {"dnf", "podman", "python3-apt", "rpm"}
NEW_PACKAGES = (*sorted({*PACKAGES} - ONLY_ON_12), "docker-cli", "lxc", "systemd-container")
PACKAGES_OF = {
    12: PACKAGES,
    13: (*NEW_PACKAGES, "munge", "slurm-client", "slurmctld", "slurmd"),
    "sid": (*NEW_PACKAGES, "docker-compose", "incus-base"),
}

# Debian 11 is the nearest to Ubuntu 20.04 and RHEL 8 that can be had. Its Python, 3.9, is for the stand-ins.
OLD_SUITE = SUITES[11]
OLD_PACKAGES = ("busybox-static", "dbus", "docker.io", "iproute2", "procps", "python3", "rpm", "systemd")


def root(extra_packages=(), debian=12):
    """A root with systemd and the engines, of Debian 12, 13 or "sid"."""
    suite, packages = SUITES[debian], sorted({*PACKAGES_OF[debian], *extra_packages})
    return cached("root", [suite, *packages], lambda target: _bootstrap(suite, "apt", packages, target))


def old_root():
    """A Debian 11 root with systemd 247, Docker 20.10 and runc 1.0.0-rc93."""
    key = [OLD_SUITE, *OLD_PACKAGES]
    return cached("root", key, lambda target: _bootstrap(OLD_SUITE, "apt", OLD_PACKAGES, target))


def bare_root(suite):
    """A root with no more than the README asks for."""
    packages = ("ca-certificates", "python3-venv", "sudo")
    return cached("root", [suite, *packages], lambda target: _bootstrap(suite, "minbase", packages, target))


def runc_rc93():
    """A layer that replaces runc with 1.0.0-rc93."""
    return _from_bullseye("runc", "usr/sbin", ["usr/sbin/runc"])


def systemd_247():
    """A layer that replaces PID 1 with one whose device programs have no name."""
    return _from_bullseye(
        "systemd", "usr/lib/systemd", ["lib/systemd/systemd", "lib/systemd/libsystemd-shared-247.so"]
    )


def systemd_254():
    """A layer that replaces PID 1 with one whose journal names the caller of a reload."""
    backports = f"{SUITE}-backports"
    libraries = f"usr/lib/{platform.machine()}-linux-gnu/systemd"

    def build(target):
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            packages = [f"{name}/{backports}" for name in ("systemd", "libsystemd-shared", "libsystemd0")]
            _bootstrap(SUITE, "extract", packages, scratch, backports)
            (target / "usr/lib/systemd").mkdir(parents=True)
            shutil.copy(f"{scratch}/lib/systemd/systemd", target / "usr/lib/systemd")
            # Their names carry the version, so the root's systemctl and journald keep their own.
            shutil.copytree(f"{scratch}/{libraries}", target / libraries)

    return cached("systemd", [backports, libraries], build)


def _from_bullseye(package, folder, files):
    def build(target):
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            _bootstrap(OLD_SUITE, "extract", [package], scratch)
            (target / folder).mkdir(parents=True)
            for file in files:
                shutil.copy(f"{scratch}/{file}", target / folder)

    return cached(package, [OLD_SUITE, *files], build)


def dependencies(base):
    """A layer with a virtual environment of the reconciler's dependencies, for the Python of that root."""
    python = python_of(base)

    def build(target):
        make_venv(target, python, platform.machine())
        compile_all = (
            f'mount --bind "$1/opt" "$2/opt" && chroot "$2" /usr/bin/python3 -m compileall -q {VENV}'
        )
        _run("unshare", "--mount", "sh", "-c", compile_all, "sh", target, base)

    return cached("dependencies", [python, SITE_PACKAGES, *requirements()], build)


def _bootstrap(suite, variant, packages, target, extra_suite=None):
    # In a mount namespace of its own, an interrupted build leaves nothing mounted in the cache.
    options = [f"--variant={variant}", f"--include={','.join(packages)}", *APT_OPTIONS]
    if extra_suite:
        # The first source is the suite's own, and the same archive has the other.
        copy = f"1{{p;s/ {suite} / {extra_suite} /}}"
        options.append(f'--setup-hook=sed -i "{copy}" "$1/etc/apt/sources.list"')
    # With no mirror, the choice is left to mmdebstrap.
    _run("unshare", "--mount", "mmdebstrap", *options, suite, target, *filter(None, [mirror()]))


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, umask=0o022)
    if done.returncode:
        raise RuntimeError(
            f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}"
        )
    return done.stdout
