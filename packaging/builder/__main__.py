"""The command line of packaging/build."""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from builder import archive, bundle, deb, image, layout, notices, rpm
from builder.bundle import Bundle
from builder.project import ARCHES, CHECKOUT, NAME, BuildError, native
from reconciler import __version__

CHECKSUMS = "SHA256SUMS"


def tarball(made: Bundle, release: str, date: int, scratch: Path) -> Path:
    file = scratch / f"{NAME}-{made.version}-{release}-{made.arch.name}.tar.gz"
    layout.relocatable(made, scratch / NAME, date)
    file.write_bytes(archive.compress(archive.tar(scratch / NAME, NAME, date)))
    return file


def directory(made: Bundle, release: str, date: int, scratch: Path) -> Path:
    layout.relocatable(made, scratch / NAME, date)
    archive.settle(scratch / NAME, date)
    return scratch / NAME


def rootfs(made: Bundle, release: str, date: int, scratch: Path) -> Path:
    root = scratch / f"{NAME}-rootfs"
    image.make_root(made, root, scratch)
    archive.settle(root, date)
    return root


FILES = {"deb": deb.build, "rpm": rpm.build, "tar": tarball, "image": image.build}
FOLDERS = {"dir": directory, "rootfs": rootfs}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="packaging/build",
        description="Builds the .deb, the .rpm, the tarball and the container image.",
        epilog="--arch and --format may be repeated. docs/install.md has more.",
    )
    parser.add_argument("--arch", choices=ARCHES, action="append", help=f"default: {native().name}")
    parser.add_argument(
        "--format",
        choices=FILES | FOLDERS,
        action="append",
        help=f"default: {', '.join(FILES)}; dir is the tarball unpacked, and rootfs the image",
    )
    parser.add_argument("--release", default="1", help="the package's revision; default: %(default)s")
    parser.add_argument("--output", type=Path, default=CHECKOUT / "dist", help="default: dist/")
    args = parser.parse_args()
    args.arch = list(dict.fromkeys(args.arch or [native().name]))
    args.format = list(dict.fromkeys(args.format or FILES))
    if not re.fullmatch(r"[A-Za-z0-9.+~]+", args.release):
        parser.error("--release may hold only letters, digits and . + ~, such as 2 or 1.el8")
    if len(args.arch) > 1 and FOLDERS.keys() & args.format:
        parser.error("the formats dir and rootfs take one --arch")
    return args


def source_date() -> int:
    """The time of every file: SOURCE_DATE_EPOCH, or else the last commit's, or else now."""
    date = os.environ.get("SOURCE_DATE_EPOCH", "")
    if date and not date.isdecimal():
        raise BuildError(f"SOURCE_DATE_EPOCH is {date!r}. Give it in seconds since 1970, or unset it.")
    if not date and shutil.which("git"):
        command = ["git", "log", "-1", "--no-show-signature", "--format=%ct"]
        date = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True).stdout.strip()
    return int(date or time.time())


def deliver(made: Path, output: Path) -> None:
    target = output / made.name
    if made.is_dir() and target.exists():
        # The checkout may have the same name.
        if not any((target / mark).exists() for mark in ("python/bin/python3._pth", f"usr/lib/{NAME}")):
            raise BuildError(f"{target} is not from an earlier build. Move it, or choose another --output.")
        shutil.rmtree(target)
    shutil.move(made, target)
    print(target)


def write_checksums(output: Path) -> None:
    """Of earlier builds too, so that one list serves a release of several architectures."""
    files = sorted(path for path in output.glob(f"{NAME}[-_]*") if path.is_file())
    lines = (f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n" for file in files)
    (output / CHECKSUMS).write_text("".join(lines))


def main() -> None:
    args, date = parse(), source_date()
    args.output.mkdir(parents=True, exist_ok=True)
    for arch in args.arch:
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name).resolve()
            made = bundle.make(ARCHES[arch], __version__, scratch)
            for kind in args.format:
                (scratch / kind).mkdir()
                deliver((FILES | FOLDERS)[kind](made, args.release, date, scratch / kind), args.output)
            if FILES.keys() & args.format:
                notices.write(scratch, made.version, made.components)
                sbom = scratch / f"{NAME}-{made.version}-{args.release}-{arch}.cdx.json"
                deliver((scratch / notices.SBOM).rename(sbom), args.output)
                write_checksums(args.output)


if __name__ == "__main__":
    try:
        main()
    except (BuildError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
