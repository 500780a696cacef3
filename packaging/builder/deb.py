"""The .deb, as deb(5) describes it. Written here, so that a machine without dpkg can build it."""

import hashlib
import shutil
import textwrap
from pathlib import Path

from builder import archive, layout
from builder.bundle import Bundle
from builder.project import DESCRIPTION, GLIBC, NAME, PACKAGING, SUMMARY

SCRIPTS = {"postinst": "postinstall", "prerm": "preremove", "postrm": "postremove"}


def build(bundle: Bundle, release: str, date: int, scratch: Path) -> Path:
    root, control = scratch / "root", scratch / "control"
    layout.package(bundle, root, "vendor-completions", date)
    _write_control(bundle, release, root, control)

    members = {
        "debian-binary": b"2.0\n",
        "control.tar.gz": archive.compress(archive.tar(control, ".", date)),
        "data.tar.gz": archive.compress(archive.tar(root, ".", date)),
    }
    package = scratch / f"{NAME}_{bundle.version}-{release}_{bundle.arch.name}.deb"
    with package.open("wb") as file:
        file.write(b"!<arch>\n")
        for name, data in members.items():
            # ar's header: the name, time, owner, group, mode and size. Each member starts on an even byte.
            file.write(f"{name:<16}{date:<12}{0:<6}{0:<6}{100644:<8}{len(data):<10}`\n".encode())
            file.write(data + b"\n" * (len(data) % 2))
    return package


def _write_control(bundle: Bundle, release: str, root: Path, control: Path) -> None:
    files = sorted(path for path in root.rglob("*") if path.is_file() and not path.is_symlink())
    fields = {
        "Package": NAME,
        "Version": f"{bundle.version}-{release}",
        "Architecture": bundle.arch.name,
        "Section": "admin",
        "Priority": "optional",
        "Maintainer": f"{NAME} maintainers",
        "Installed-Size": sum(path.stat().st_size // 1024 + 1 for path in files),
        # procps holds the `kill` of the unit's ExecReload.
        "Depends": f"libc6 (>= {GLIBC}), procps",
        "Description": f"{SUMMARY}\n{textwrap.indent(DESCRIPTION, ' ')}",
    }
    control.mkdir()
    (control / "control").write_text("".join(f"{key}: {value}\n" for key, value in fields.items()))
    (control / "conffiles").write_text(f"/etc/{NAME}/reconciler.toml\n")
    # For `dpkg --verify`.
    with (control / "md5sums").open("w") as sums:
        for path in files:
            if not path.is_relative_to(root / "etc"):
                digest = hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()
                sums.write(f"{digest}  {path.relative_to(root)}\n")
    for name, script in SCRIPTS.items():
        shutil.copy(PACKAGING / "scripts" / script, control / name)
        (control / name).chmod(0o755)
