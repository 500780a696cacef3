"""What is unpacked over the guest's root at each boot: the checkout's product and the rig's own files."""

import hashlib
import io
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

from tests.qemu.image import HERE, Image, run, stage
from tests.support.images import CHECKOUT, GUEST_MODULES, SITE_PACKAGES
from tests.support.product import LAUNCHER, UNIT, copy_package

GUEST = HERE / "guest"
STANDINS = CHECKOUT / "tests/rig/standins"
MODULES = ("nvidia", "nvidia_uvm", "bystander")
PROBE_IMAGE = "localhost/probe:1"


def archive(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def container_image(probe: bytes) -> bytes:
    """In `docker save` form, which Docker, Podman and containerd all load."""
    layer = archive({"probe": probe})
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Entrypoint": ["/probe"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [PROBE_IMAGE], "Layers": ["layer.tar"]}]
    documents = {"config.json": config, "manifest.json": manifest}
    return archive({"layer.tar": layer} | {name: json.dumps(it).encode() for name, it in documents.items()})


def make_binaries(out: Path, root: Path) -> None:
    [headers] = root.glob("usr/src/linux-headers-*-amd64")
    with tempfile.TemporaryDirectory(dir=root / "tmp") as directory:
        work = Path(directory)
        inside = f"/{work.relative_to(root)}"
        for module in MODULES:
            shutil.copy(GUEST / "driver.c", work / f"{module}.c")
        (work / "Kbuild").write_text("".join(f"obj-m += {module}.o\n" for module in MODULES))
        # The objtool of a current kernel reads /proc.
        with_proc = "unshare", f"--root={root}", "--mount-proc"
        run(*with_proc, "make", "-s", "-C", f"/{headers.relative_to(root)}", f"M={inside}", "modules")
        for module in work.glob("*.ko"):
            shutil.copy(module, out)

        shutil.copy(GUEST / "probe.c", work)
        run("chroot", root, "gcc", "-O2", "-Wall", "-static", "-s", f"{inside}/probe.c", f"-o{inside}/probe")
        (out / "probe.tar").write_bytes(container_image((work / "probe").read_bytes()))


def install(source: Path, target: Path, mode: int = 0o755) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    target.chmod(mode)


def add_product(tree: Path, root: Path) -> None:
    package = tree / SITE_PACKAGES[1:] / "reconciler"
    copy_package(package)
    install(UNIT, tree / "etc/systemd/system" / UNIT.name, 0o644)
    # Compiling under emulation would add many seconds to the first start.
    run("chroot", root, "python3", "-m", "compileall", "-q", f"/{package.relative_to(root)}")
    launcher = tree / "usr/local/bin/reconciler"
    launcher.parent.mkdir(parents=True)
    launcher.write_text(LAUNCHER)
    launcher.chmod(0o755)


def add_rig(tree: Path, root: Path) -> None:
    sources = root.name, PROBE_IMAGE, MODULES, [path.read_text() for path in sorted(GUEST.glob("*.c"))]
    binaries = stage("binaries", sources, lambda out: make_binaries(out, root))
    for path in (*binaries.iterdir(), *GUEST.glob("*.py"), *GUEST_MODULES, STANDINS / "driver.py"):
        install(path, tree / "opt/rig" / path.name)
    for unit in (GUEST / "units").iterdir():
        install(unit, tree / "etc/systemd/system" / unit.name, 0o644)
    # The guest needs no generator, and each one slows every reload.
    masks = tree / "etc/systemd/system-generators"
    masks.mkdir()
    for generator in (root / "lib/systemd/system-generators").iterdir():
        (masks / generator.name).symlink_to("/dev/null")
    # Compiling AppArmor's profiles takes minutes in the guest, so those of absent programs are left out.
    disabled = tree / "etc/apparmor.d/disable"
    disabled.mkdir(parents=True)
    for profile in (root / "etc/apparmor.d").iterdir():
        if profile.is_file() and not any(root.glob(f"usr/*bin/{profile.name.rpartition('.')[2]}")):
            (disabled / profile.name).symlink_to(f"../{profile.name}")
    for module in STANDINS.glob("*.py"):
        install(module, tree / "opt/rig/standins" / module.name, 0o644)
    install(STANDINS / "hook.py", tree / "usr/bin/nvidia-container-runtime-hook")
    install(STANDINS / "runtime.py", tree / "usr/bin/nvidia-container-runtime")
    # In Debian sid, systemd no longer depends on the package that has these.
    for name in ("mount", "umount"):
        if not (root / "usr/bin" / name).exists():
            (tree / "usr/bin" / name).symlink_to("busybox")


def build(image: Image, out: Path) -> Path:
    # Inside the guest's tree, so that its own Python can compile the product.
    with tempfile.TemporaryDirectory(dir=image.root / "tmp") as directory:
        tree = Path(directory)
        add_product(tree, image.root)
        add_rig(tree, image.root)
        with tarfile.open(out, "w", format=tarfile.GNU_FORMAT) as tar:
            for child in tree.iterdir():
                tar.add(child, child.name)
    return out
