"""Builds a Debian 11 guest for arm64. The host cannot run its programs, so the guest finishes the job."""

import shutil
import subprocess
from pathlib import Path

from tests.qemu.image import INIT, Image, mirror, run, stage
from tests.qemu.machine import emulator
from tests.rig.image import OLD_PACKAGES, OLD_SUITE

KERNEL = "linux-image-cloud-arm64"
MODULES = ("virtio_pci", "virtio_blk", "virtio_console", "virtio_rng", "crc32c", "ext4")

INITRD_INIT = """#!/busybox sh
set -e
for module in /modules/*; do /busybox insmod "$module"; done
/busybox mount -t devtmpfs devtmpfs /dev
/busybox mount -t ext4 /dev/vda /root
/busybox mount -o move /dev /root/dev
exec /busybox switch_root /root /rig-init
"""

# The kernel panics when this exits, and QEMU then ends.
SECOND_STAGE = """#!/bin/sh -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
/debootstrap/debootstrap --second-stage
rm -r /etc/systemd/system/*.wants /var/cache/apt/archives/*.deb
mv /rig-init.next /rig-init
sync
echo "The root is complete."
"""


def make_kernel(out: Path) -> None:
    tree, initrd = out / "tree", out / "initrd"
    options = "--variant=extract", "--architectures=arm64", f"--include={KERNEL},busybox-static"
    run("mmdebstrap", *options, OLD_SUITE, tree, f"deb {mirror()} {OLD_SUITE} main")
    [kernel] = tree.glob("boot/vmlinuz-*")
    version = kernel.name.removeprefix("vmlinuz-")
    shutil.copy(kernel, out / "vmlinuz")

    for folder in ("modules", "dev", "root"):
        (initrd / folder).mkdir(parents=True)
    run("depmod", "--basedir", tree, version)
    query = ["modprobe", f"--dirname={tree}", f"--set-version={version}", "--show-depends", "--all", *MODULES]
    steps = map(str.split, subprocess.check_output(query, text=True).splitlines())
    for order, module in enumerate(dict.fromkeys(step[1] for step in steps if step[0] == "insmod")):
        shutil.copy(module, initrd / f"modules/{order:02}.ko")
    shutil.copy(tree / "bin/busybox", initrd)
    write_script(initrd / "init", INITRD_INIT)
    run("sh", "-c", 'cd "$1" && find . | cpio --quiet -o -H newc >../initrd.img', "sh", initrd)
    shutil.rmtree(tree)
    shutil.rmtree(initrd)


def make_disk(out: Path, boot: Path) -> None:
    tree, disk, console = out / "tree", out / "disk.img", out / "console.log"
    options = "--foreign", "--arch=arm64", "--variant=minbase", f"--include={','.join(OLD_PACKAGES)}"
    run("debootstrap", *options, OLD_SUITE, tree, mirror())
    (tree / "etc/machine-id").write_text("0123456789abcdef0123456789abcdef\n")
    write_script(tree / "rig-init", SECOND_STAGE)
    write_script(tree / "rig-init.next", INIT)
    run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", tree, disk, "4G")
    shutil.rmtree(tree)

    drive = f"file={disk},format=raw,if=virtio,cache=unsafe"
    run(*emulator(_image(boot, disk), console), "-nic", "none", "-drive", drive)
    if "The root is complete." not in console.read_text():
        raise SystemExit(f"debootstrap's second stage failed: see {console}")


def write_script(path: Path, text: str) -> None:
    path.write_text(text)
    path.chmod(0o755)


def _image(boot: Path, disk: Path) -> Image:
    return Image(boot, boot / "vmlinuz", boot / "initrd.img", disk, machine="aarch64")


def build() -> Image:
    boot = stage("arm64-kernel", (OLD_SUITE, KERNEL, MODULES, INITRD_INIT), make_kernel)
    disk = stage(
        "arm64-disk", (OLD_SUITE, OLD_PACKAGES, SECOND_STAGE, INIT), lambda out: make_disk(out, boot)
    )
    return _image(boot, disk / "disk.img")
