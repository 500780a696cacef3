"""Builds the guest's kernel and disk, in stages that are cached by their inputs."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.support import images
from tests.support.images import APT_OPTIONS, SITE_PACKAGES, SUITES

HERE = Path(__file__).parent
CACHE = images.CACHE / "qemu"

PACKAGES = (
    "systemd systemd-sysv udev dbus kmod procps busybox-static python3 python3-grpcio "
    "docker.io containerd runc podman crun apparmor "
    "linux-image-cloud-amd64 linux-headers-cloud-amd64 initramfs-tools zstd gcc libc6-dev make"
)
NEW_PACKAGES = f"{PACKAGES} docker-cli uidmap dbus-user-session munge slurm-client slurmctld slurmd"
KUBELETS = ("1.18.8", "1.21.2", "1.34.3")
NEW_RUNC = "1.4.1"

# The root is writable and /dev is mounted by now, and systemd has not read its units yet.
INIT = """#!/bin/sh -e
/bin/busybox tar -xf /dev/vdb -C /
exec /lib/systemd/systemd
"""


@dataclass(frozen=True)
class Image:
    root: Path  # the guest's tree, for running its compiler and Python at native speed
    kernel: Path
    initrd: Path
    disk: Path
    machine: str = "x86_64"

    def versions(self) -> str:
        names = "linux-image-cloud-amd64", "systemd", "docker.io", "containerd", "runc", "podman", "crun"
        query = ["dpkg-query", f"--admindir={self.root}/var/lib/dpkg", "-Wf", "${Package} ${Version}, "]
        return subprocess.check_output([*query, *names], text=True).rstrip(", ")


def run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)


def stage(name: str, inputs: object, make: Callable[[Path], None]) -> Path:
    """The directory that `make` fills, rebuilt only when `inputs` change."""
    return images.cached(name, [repr(inputs)], make, CACHE)


def mirror() -> str:
    if not (found := images.mirror()):
        raise SystemExit("apt knows no Debian archive: run `apt-get update` on a Debian host")
    return found


def make_root(out: Path, suite: str, packages: str) -> None:
    run(
        "mmdebstrap",
        "--variant=apt",
        f"--include={packages}",
        *APT_OPTIONS,
        '--essential-hook=mkdir -p "$1/etc/initramfs-tools/conf.d" "$1/usr/share/initramfs-tools/modules.d"',
        '--essential-hook=echo MODULES=list > "$1/etc/initramfs-tools/conf.d/rig"',
        '--essential-hook=printf "virtio_pci\\nvirtio_blk\\nvirtio_console\\n"'
        ' > "$1/usr/share/initramfs-tools/modules.d/rig"',
        suite,
        out,
        f"deb {mirror()} {suite} main",
    )


def conda(prefix: Path, *specs: str) -> None:
    if not shutil.which("micromamba"):
        raise SystemExit("micromamba must be on PATH: the kubelets and runc 1.4 come from conda-forge")
    run("micromamba", "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge", *specs)


def make_tools(out: Path) -> None:
    """The guest's /opt/tools: the versions that bookworm does not have."""
    scratch = out / "scratch"
    for version in KUBELETS:
        conda(scratch / version, "--no-deps", f"kubernetes-node={version}")
        shutil.copy(scratch / version / "bin/kubelet", out / f"kubelet-{version}")

    # It needs its own libseccomp, whose path is written into it.
    conda(out / "conda-runc", "--relocate-prefix=/opt/tools/conda-runc", f"runc={NEW_RUNC}")
    (out / f"runc-{NEW_RUNC}").symlink_to("conda-runc/bin/runc")

    bullseye = scratch / "bullseye"
    source = f"deb {mirror()} bullseye main"
    run("mmdebstrap", "--variant=extract", "--include=runc", "bullseye", bullseye, source)
    shutil.copy(bullseye / "usr/sbin/runc", out / "runc-rc93")
    shutil.rmtree(scratch)


def make_disk(out: Path, root: Path, tools: Path) -> None:
    tree = out / "tree"
    run("cp", "-a", root, tree)
    run("cp", "-a", tools, tree / "opt/tools")

    # The product gets a virtual environment of its own, with the wheels for the guest's Python.
    images.make_venv(tree, images.python_of(tree), "x86_64")
    run("chroot", tree, "python3", "-m", "compileall", "-q", SITE_PACKAGES)

    (tree / "etc/machine-id").write_text("0123456789abcdef0123456789abcdef\n")
    (tree / "etc/hostname").write_text("rig\n")
    (tree / "etc/hosts").write_text("127.0.0.1 localhost rig\n")
    (tree / "etc/resolv.conf").write_text("")
    (tree / "rig-init").write_text(INIT)
    (tree / "rig-init").chmod(0o755)
    # Each test starts the services that it needs.
    for wants in (tree / "etc/systemd/system").glob("*.wants"):
        shutil.rmtree(wants)

    run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", tree, out / "disk.img", "6G")
    shutil.rmtree(tree)


def build(debian: int | str = 12) -> Image:
    suite, packages = SUITES[debian], PACKAGES if debian == 12 else NEW_PACKAGES
    root = stage("root", (suite, packages), lambda out: make_root(out, suite, packages))
    tools = stage("tools", (KUBELETS, NEW_RUNC), make_tools)
    disk = stage(
        "disk",
        (root.name, tools.name, images.requirements(), SITE_PACKAGES, INIT),
        lambda out: make_disk(out, root, tools),
    )
    [kernel], [initrd] = root.glob("boot/vmlinuz-*"), root.glob("boot/initrd.img-*")
    return Image(root, kernel, initrd, disk / "disk.img")
