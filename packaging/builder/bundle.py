"""Makes the bundle: one folder that holds CPython, the libraries and the product, and runs from anywhere."""

import compileall
import py_compile
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from hatchling.builders.wheel import WheelBuilder

from builder import conda, elf, notices, pip, tools, unused
from builder.notices import Component
from builder.project import CHECKOUT, GLIBC, HOME, LOCKS, NAME, PACKAGING, PYTHON, Arch, BuildError

STDLIB = f"lib/python{PYTHON}"
SITE_PACKAGES = f"{STDLIB}/site-packages"
ZONEINFO = "/usr/share/zoneinfo"


class Bundle(NamedTuple):
    folder: Path
    arch: Arch
    version: str
    components: list[Component]


def make(arch: Arch, version: str, scratch: Path) -> Bundle:
    folder = scratch / NAME
    python = folder / "python"
    # What conda's packages look up by an absolute path is then below a folder that only root can make.
    packages = conda.unpack("python", arch, scratch / "conda", f"{HOME}/python")
    (interpreter,) = (package for package in packages if package.name == "python")

    _add_interpreter(interpreter, python)
    wheels = _add_libraries(arch, python / SITE_PACKAGES, scratch)
    _add_product(python / SITE_PACKAGES, scratch)
    shipped = [interpreter, *_add_shared_libraries(packages, python)]
    _add_launcher(folder)

    _strip(python, arch, scratch)
    elf.check(python, arch, GLIBC)
    _compile(python)
    components = [notices.of_conda(package, packages) for package in shipped] + wheels
    return Bundle(folder, arch, version, components)


def _add_interpreter(package: conda.Package, python: Path) -> None:
    shutil.copytree(package.folder / STDLIB, python / STDLIB)
    unused.remove(python / STDLIB, unused.STANDARD_LIBRARY)
    (python / "bin").mkdir()
    shutil.copy(package.folder / f"bin/python{PYTHON}", python / "bin/python3")
    # With this file Python takes its path from nowhere else: no PYTHONPATH, PYTHONHOME or site packages.
    path = (STDLIB, f"{STDLIB}/lib-dynload", SITE_PACKAGES)
    (python / "bin/python3._pth").write_text("".join(f"../{entry}\n" for entry in path))
    # Time zones are the node's.
    (settings,) = (python / STDLIB).glob("_sysconfigdata_*.py")
    settings.write_text(f"{settings.read_text()}\nbuild_time_vars['TZPATH'] = {ZONEINFO!r}\n")


def _add_libraries(arch: Arch, site: Path, scratch: Path) -> list[Component]:
    lines = (LOCKS / "bundle.txt").read_text().splitlines(keepends=True)
    wanted = scratch / "requirements.txt"
    wanted.write_text("".join(line for line in lines if line.partition("==")[0] not in unused.LIBRARIES))
    wheels = pip.install(site, arch, GLIBC, "--require-hashes", "--no-deps", f"--requirement={wanted}")
    return [notices.of_wheel(wheel, site) for wheel in wheels]


def _add_product(site: Path, scratch: Path) -> None:
    (wheel,) = WheelBuilder(str(CHECKOUT)).build(directory=str(scratch), versions=["standard"])
    shutil.unpack_archive(wheel, site, "zip")
    unused.remove(site, unused.SITE_PACKAGES)


def _add_shared_libraries(packages: list[conda.Package], python: Path) -> list[conda.Package]:
    """Adds those that something in the bundle links, and returns the packages that they came from."""
    owners = {name: package for package in packages for name in package.files}
    used = {}
    unread = elf.find(python)
    while unread:
        for name in (f"lib/{library}" for library in elf.needs(unread.pop()).libraries):
            if name in owners and not (python / name).exists():
                shutil.copy(owners[name].folder / name, python / name)
                used[owners[name].name] = owners[name]
                unread.append(python / name)
    return list(used.values())


def _add_launcher(folder: Path) -> None:
    (folder / "bin").mkdir()
    for source, target in {"reconciler": "bin/reconciler", "start": "python/bin/start"}.items():
        shutil.copy(PACKAGING / "files" / source, folder / target)
        (folder / target).chmod(0o755)
    # `reconciler install-unit` looks for the command beside the interpreter.
    (folder / "python/bin/reconciler").symlink_to("../../bin/reconciler")


def _strip(python: Path, arch: Arch, scratch: Path) -> None:
    strip = tools.fetch(f"strip-{arch.name}", f"{arch.machine}-conda-linux-gnu-strip", scratch)
    if strip:
        tools.run(strip, "--strip-unneeded", *elf.find(python))
    else:
        print(f"note: no strip for {arch.name} runs here, so the debug symbols stay", file=sys.stderr)


def _compile(python: Path) -> None:
    """Bytecode that is checked by its source's hash stays valid whatever an installer does to file times."""
    compiled = compileall.compile_dir(
        python / STDLIB,
        ddir=f"{HOME}/python/{STDLIB}",
        quiet=1,
        invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH,
    )
    if not compiled:
        raise BuildError("a module does not compile. Correct the error above.")
