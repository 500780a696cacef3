"""Where each format puts the bundle and the files that go with it."""

import shutil
from pathlib import Path

from builder import archive, manual, notices
from builder.bundle import Bundle
from builder.project import CHECKOUT, HOME, NAME, PACKAGING

UNIT = f"{NAME}.service"


def _copy(source: Path, target: Path, mode: int = 0o644) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    target.chmod(mode)


def relocatable(bundle: Bundle, folder: Path, date: int) -> None:
    archive.link_tree(bundle.folder, folder)
    notices.write(folder, bundle.version, bundle.components)
    manual.write(folder / "share", "site-functions", date)
    _copy(CHECKOUT / "config/reconciler.toml", folder / f"share/doc/{NAME}/reconciler.toml")
    _copy(PACKAGING / "scripts/service", folder / "service", 0o755)


def installed(bundle: Bundle, root: Path) -> Path:
    """The part that the packages and the image share. Returns the bundle's folder there."""
    home = root / HOME.lstrip("/")
    archive.link_tree(bundle.folder, home)
    _copy(PACKAGING / "files/start", root / "usr/bin/reconciler", 0o755)
    return home


def package(bundle: Bundle, root: Path, zsh_folder: str, date: int) -> None:
    home = installed(bundle, root)
    # Not in /usr/share/doc, which a node may be set up to leave out.
    notices.write(home, bundle.version, bundle.components)
    manual.write(root / "usr/share", zsh_folder, date)
    for name in (notices.NOTICES, notices.SBOM):
        (root / f"usr/share/doc/{NAME}/{name}").symlink_to(f"../../../lib/{NAME}/{name}")
    _copy(CHECKOUT / "config/reconciler.toml", root / f"etc/{NAME}/reconciler.toml")
    _copy(PACKAGING / "scripts/service", home / "service", 0o755)
    # The scripts put the unit in place: RHEL reloads systemd for a package that owns one.
    # A bare name would prefer whatever /usr/local/bin holds.
    unit = (CHECKOUT / "systemd" / UNIT).read_text()
    (home / UNIT).write_text(unit.replace("=reconciler ", "=/usr/bin/reconciler "))
