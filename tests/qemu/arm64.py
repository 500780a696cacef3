"""Builds a Debian 11 guest for arm64. Its packages' scripts run under QEMU's user-mode emulation."""

import shutil
import subprocess
from pathlib import Path

from tests.qemu.image import INIT, Image, mirror, run, stage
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

# With container=lxc, debootstrap does without mknod, which a user namespace forbids.
SECOND_STAGE = """
container=lxc chroot "$1" /debootstrap/debootstrap --second-stage
rm -r "$1"/etc/systemd/system/*.wants "$1"/var/cache/apt/archives/*.deb
"""
# From Linux 6.7 a user namespace can have a binfmt_misc of its own, which leaves the host's alone.
REGISTER_EMULATOR = """
mount -t binfmt_misc binfmt_misc /proc/sys/fs/binfmt_misc
cat /usr/lib/binfmt.d/qemu-aarch64.conf >/proc/sys/fs/binfmt_misc/register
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


def run_second_stage(tree: Path) -> None:
    unshare = "unshare", "--mount", "--pid", "--kill-child"
    if Path("/proc/sys/fs/binfmt_misc/qemu-aarch64").exists():
        run(*unshare, "sh", "-ec", SECOND_STAGE, "sh", tree)
        return
    # The first shell says that the namespace exists, and then waits for its id maps.
    command = ["unshare", "--user", "sh", "-ec", 'echo; read -r _; exec "$@" >&2', "sh", *unshare]
    command += ["sh", "-ec", REGISTER_EMULATOR + SECOND_STAGE, "sh", str(tree)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{shell.pid}/{name}").write_text("0 0 65536")
        shell.communicate(b"\n")
    if shell.returncode:
        raise SystemExit(
            "debootstrap failed. Before Linux 6.7, run `systemctl restart systemd-binfmt` first."
        )


def make_disk(out: Path) -> None:
    tree = out / "tree"
    options = "--foreign", "--arch=arm64", "--variant=minbase", f"--include={','.join(OLD_PACKAGES)}"
    run("debootstrap", *options, OLD_SUITE, tree, mirror())
    (tree / "etc/machine-id").write_text("0123456789abcdef0123456789abcdef\n")
    run_second_stage(tree)
    write_script(tree / "rig-init", INIT)
    run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", tree, out / "disk.img", "4G")
    shutil.rmtree(tree)


def write_script(path: Path, text: str) -> None:
    path.write_text(text)
    path.chmod(0o755)


def build() -> Image:
    boot = stage("arm64-kernel", (OLD_SUITE, KERNEL, MODULES, INITRD_INIT), make_kernel)
    disk = stage("arm64-disk", (OLD_SUITE, OLD_PACKAGES, SECOND_STAGE, INIT), make_disk)
    return Image(boot, boot / "vmlinuz", boot / "initrd.img", disk / "disk.img", machine="aarch64")
