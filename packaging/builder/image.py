"""The container image: the bundle and a glibc, on no base image."""

import hashlib
import json
import shutil
import time
from pathlib import Path

from builder import archive, conda, elf, layout, notices
from builder.bundle import ZONEINFO, Bundle
from builder.project import NAME

# deploy/Containerfile says the same.
SETTINGS = {
    # "void" keeps NVIDIA's runtime, where it is the default, from handing this container any GPU.
    "Env": ["PATH=/usr/local/bin:/usr/bin:/bin", "NVIDIA_VISIBLE_DEVICES=void"],
    "Entrypoint": ["reconciler"],
    "Cmd": ["run"],
}

# glibc loads these by itself, to look up users and hosts.
NAME_SERVICE = ("libnss_files.so.2", "libnss_dns.so.2", "libresolv.so.2")
ETC = {
    "passwd": "root:x:0:0:root:/:/sbin/nologin\n",
    "group": "root:x:0:\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}


def make_root(bundle: Bundle, root: Path, scratch: Path) -> None:
    home = layout.installed(bundle, root)
    packages = conda.unpack("image", bundle.arch, scratch / "conda", "/usr")
    folders = {package.name: package.folder for package in packages}

    # NVIDIA's library, which is loaded from the node, links no more of glibc than Python does.
    (glibc,) = folders[f"sysroot_{bundle.arch.conda}"].glob("*/sysroot/lib64")
    loader = Path(bundle.arch.loader)
    (root / "lib64").mkdir()
    for name in (*elf.GLIBC_LIBRARIES, *NAME_SERVICE, loader.name):
        shutil.copy(glibc / name, root / "lib64")
    (root / "lib").symlink_to("lib64")

    shutil.copytree(folders["tzdata"] / "share/zoneinfo", root / ZONEINFO.lstrip("/"))
    (root / "etc/ssl/certs").mkdir(parents=True)
    shutil.copy(folders["ca-certificates"] / "ssl/cacert.pem", root / "etc/ssl/certs/ca-certificates.crt")
    for name, text in ETC.items():
        (root / "etc" / name).write_text(text)
    (root / "tmp").mkdir()
    notices.write(home, bundle.version, bundle.components + [notices.of_conda(p, packages) for p in packages])


def build(bundle: Bundle, release: str, date: int, scratch: Path) -> Path:
    """An archive in the format of `docker save`, which Podman, containerd and skopeo read too."""
    root, folder = scratch / "root", scratch / "image"
    make_root(bundle, root, scratch)
    layer = archive.tar(root, ".", date)
    created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(date))
    config = {
        "os": "linux",
        "architecture": bundle.arch.name,
        "created": created,
        "config": SETTINGS,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
        "history": [{"created": created, "created_by": "packaging/build"}],
    }
    manifest = [
        {"Config": "config.json", "RepoTags": [f"{NAME}:{bundle.version}"], "Layers": ["layer.tar.gz"]}
    ]
    folder.mkdir()
    (folder / "layer.tar.gz").write_bytes(archive.compress(layer))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "manifest.json").write_text(json.dumps(manifest))

    image = scratch / f"{NAME}-{bundle.version}-{release}-{bundle.arch.name}.image.tar"
    image.write_bytes(archive.tar(folder, ".", date))
    return image
