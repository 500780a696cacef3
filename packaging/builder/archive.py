"""Archives that owe nothing to the builder's user, umask or clock."""

import gzip
import io
import os
import shutil
import tarfile
from pathlib import Path


def link_tree(source: Path, target: Path) -> None:
    """A cheap copy. The two share their files, so replace one and never edit it."""
    shutil.copytree(source, target, symlinks=True, copy_function=os.link)


def settle(folder: Path, date: int) -> None:
    """Lets everybody read each file, and only its owner write."""
    for path in [folder, *folder.rglob("*")]:
        if not path.is_symlink():
            path.chmod(0o755 if path.is_dir() or path.stat().st_mode & 0o100 else 0o644)
        os.utime(path, (date, date), follow_symlinks=False)


def tar(folder: Path, top: str, date: int) -> bytes:
    """The folder, named `top` and owned by root."""

    def as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
        return member.replace(uid=0, gid=0, uname="root", gname="root", mtime=date, deep=False)

    settle(folder, date)
    buffer = io.BytesIO()
    # dpkg does not read the default format, pax.
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(folder, top, filter=as_root)
    return buffer.getvalue()


def compress(data: bytes) -> bytes:
    """With gzip, which every dpkg, rpm, tar and container runtime reads."""
    return gzip.compress(data, compresslevel=6, mtime=0)
