"""What programs and libraries need of the node, read from their ELF headers."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

from builder.project import Arch, BuildError

GLIBC_LIBRARIES = ("libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1")
MACHINES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}


class Needs(NamedTuple):
    machine: str
    libraries: list[str]
    search_path: list[str]
    symbol_versions: set[str]


def find(folder: Path) -> list[Path]:
    def is_elf(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    return sorted(p for p in folder.rglob("*") if p.is_file() and not p.is_symlink() and is_elf(p))


def needs(path: Path) -> Needs:
    with path.open("rb") as file:
        elf = ELFFile(file)
        found = Needs(MACHINES.get(elf["e_machine"], elf["e_machine"]), [], [], set())
        for section in elf.iter_sections():
            if isinstance(section, GNUVerNeedSection):
                for _, versions in section.iter_versions():
                    found.symbol_versions.update(version.name for version in versions)
            elif isinstance(section, DynamicSection):
                for tag in map(vars, section.iter_tags()):
                    if "needed" in tag:
                        found.libraries.append(tag["needed"])
                    elif search_path := tag.get("rpath") or tag.get("runpath"):
                        found.search_path.extend(search_path.split(":"))
    return found


def is_glibc(library: str, arch: Arch) -> bool:
    return library in (*GLIBC_LIBRARIES, os.path.basename(arch.loader))


def _is_newer(symbol_version: str, glibc: str) -> bool:
    if not symbol_version.startswith("GLIBC_"):
        return False
    # A name such as GLIBC_ABI_DT_RELR or GLIBC_PRIVATE is not in every glibc from the floor on.
    number = re.fullmatch(r"GLIBC_([\d.]+)", symbol_version)
    return not number or list(map(int, number[1].split("."))) > list(map(int, glibc.split(".")))


def check(folder: Path, arch: Arch, glibc: str) -> None:
    """Fails unless `folder` and that glibc are all that its files need. Its own libraries are in lib/."""
    faults = []
    for path in find(folder):
        need, name = needs(path), path.relative_to(folder)
        if need.machine != arch.machine:
            faults.append(f"{name} is for {need.machine}")
        for version in sorted(need.symbol_versions):
            if _is_newer(version, glibc):
                faults.append(f"{name} needs {version}")
        for library in need.libraries:
            if not is_glibc(library, arch) and not (folder / "lib" / library).exists():
                faults.append(f"{name} needs {library}, which is not shipped")
        for entry in need.search_path:
            place = Path(os.path.normpath(entry.replace("$ORIGIN", str(path.parent))))
            if not entry.startswith("$ORIGIN") or not place.is_relative_to(folder):
                faults.append(f"{name} looks for libraries outside the bundle, in {entry!r}")
    if faults:
        raise BuildError(
            f"the bundle needs more than glibc {glibc} on {arch.machine}:\n  "
            + "\n  ".join(faults)
            + "\nLock another release of what holds each file, or leave the file out in builder/unused.py."
        )
