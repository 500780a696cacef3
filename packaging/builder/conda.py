"""Fetches and unpacks the locked conda-forge packages. The bootstrap runs this on Python 3.9."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import rattler
from rattler.package_streaming import download_to_path, extract

from builder.project import BUILD, LOCKS, Arch, BuildError, native

LOCK = LOCKS / "conda.json"
DOWNLOADS = BUILD / "downloads"


class Package(NamedTuple):
    """A package, unpacked in `folder`."""

    name: str
    version: str
    build: str
    subdir: str
    licence: str
    sha256: str
    folder: Path
    files: list[str]


def channel() -> rattler.Channel:
    """conda-forge, or its mirror below conda's own CONDA_CHANNEL_ALIAS."""
    alias = os.environ.get("CONDA_CHANNEL_ALIAS")
    return rattler.Channel(f"{alias.rstrip('/')}/conda-forge" if alias else "conda-forge")


def locked(group: str, arch: Arch) -> dict[str, str]:
    """Each package's path in the channel, and its SHA-256. Empty if conda-forge lacks the group."""
    packages: dict[str, str] = json.loads(LOCK.read_text())[group].get(arch.conda, {})
    return packages


def download(path: str, sha256: str) -> Path:
    """Checks the file at every use, so that a damaged copy is replaced."""
    file = DOWNLOADS / path
    if file.exists() and _sha256(file) == sha256:
        return file
    file.parent.mkdir(parents=True, exist_ok=True)
    url = channel().base_url + path
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        draft = Path(scratch, file.name)
        try:
            asyncio.run(download_to_path(rattler.Client(), url, draft))
        except Exception as error:  # rattler's errors have no common class
            raise BuildError(
                f"cannot download {url}: {error}\nCheck the network, or name a mirror in CONDA_CHANNEL_ALIAS."
            ) from error
        if _sha256(draft) != sha256:
            raise BuildError(
                f"{url} has the SHA-256 {_sha256(draft)}, but {LOCK.name} says {sha256}.\n"
                "It was not used. Check the mirror or the proxy that served it."
            )
        draft.replace(file)
    return file


def _sha256(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def unpack(group: str, arch: Arch, scratch: Path, prefix: str) -> list[Package]:
    """Unpacks each package into a folder of its own, ready to be used at `prefix`."""
    packages = []
    for path, sha256 in locked(group, arch).items():
        folder = scratch / path
        if path.endswith(".conda"):
            extract(download(path, sha256), folder)
        else:
            shutil.unpack_archive(download(path, sha256), folder, "bztar", filter="tar")
        index = json.loads((folder / "info/index.json").read_text())
        entries = json.loads((folder / "info/paths.json").read_text())["paths"]
        for entry in entries:
            file = folder / entry["_path"]
            if "prefix_placeholder" in entry and not file.is_symlink():
                _relocate(file, entry["prefix_placeholder"], prefix, binary=entry["file_mode"] == "binary")
        identity = index["name"], index["version"], index["build"], index["subdir"]
        files = [entry["_path"] for entry in entries]
        packages.append(Package(*identity, index.get("license", ""), sha256, folder, files))
    return packages


def _relocate(file: Path, placeholder: str, prefix: str, *, binary: bool) -> None:
    """conda builds below a long placeholder. In a binary, each string that holds it must keep its length."""
    old, new = placeholder.encode(), prefix.encode()
    data = file.read_bytes()
    if not binary:
        data = data.replace(old, new)
    elif len(new) > len(old):
        raise BuildError(f"the path {prefix} is too long for conda's packages. Move the checkout.")
    else:
        string = re.compile(re.escape(old) + rb"[^\0]*")
        data = string.sub(lambda found: found[0].replace(old, new).ljust(len(found[0]), b"\0"), data)
    file.chmod(file.stat().st_mode | 0o200)
    file.write_bytes(data)


def install(group: str, arch: Arch, prefix: Path) -> None:
    """Makes a group's programs usable in `prefix`."""
    prefix.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=prefix.parent) as scratch:
        for package in unpack(group, arch, Path(scratch), str(prefix)):
            for name in package.files:
                (prefix / name).parent.mkdir(parents=True, exist_ok=True)
                if not os.path.lexists(prefix / name):
                    shutil.move(package.folder / name, prefix / name)


if __name__ == "__main__":
    try:
        install("python", native(), Path(sys.argv[1]))
    except BuildError as error:
        sys.exit(f"error: {error}")
