"""Lays out the packages' files and hands them to nfpm. `packaging/build` installs the tools and runs this.

The package uses the node's own Python and bundles every library. Compiled modules carry their Python version
in the file name, so one directory serves all of PYTHONS.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parent
UNIT = "gpu-cgroup-reconciler.service"

# Oldest first. nfpm.yaml and the launcher name the same versions.
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
# glibc 2.28 is RHEL 8's.
MANYLINUX = "manylinux_2_28"


def uv(*args: str | Path) -> None:
    subprocess.run(["uv", "--quiet", *args], check=True)


def bundle_libraries(wheel: Path, arch: str, site: Path, scratch: Path) -> None:
    pins = scratch / "pins.txt"
    pins.touch()
    for python in PYTHONS:
        target = scratch / python
        uv(
            *("pip", "install", wheel, "--target", target, "--constraint", pins),
            *("--python", sys.executable, "--python-version", python),
            *("--python-platform", f"{MACHINES[arch]}-{MANYLINUX}"),
            *("--only-binary", ":all:", "--link-mode", "copy"),
        )
        shutil.copytree(target, site, dirs_exist_ok=True)
        # The Pythons share the pure modules, so each must get the same release of every library.
        pins.write_text("".join(f"{d.stem.replace('-', '==')}\n" for d in site.glob("*.dist-info")))
    # These name paths of the build machine.
    shutil.rmtree(site / "bin")
    for path in [*site.glob("*.dist-info/direct_url.json"), *site.glob(".lock")]:
        path.unlink()


def link_environment(home: Path) -> None:
    """Makes `home` a virtual environment of each Python, so that child processes find the libraries too."""
    (home / "pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")
    (home / "bin").mkdir()
    for python in PYTHONS:
        (home / f"bin/python{python}").symlink_to(f"/usr/bin/python{python}")
        (home / f"lib/python{python}").mkdir(parents=True)
        (home / f"lib/python{python}/site-packages").symlink_to("../../site")


def stage(directory: Path, arch: str) -> str:
    """Fills `directory` with what nfpm.yaml refers to, and returns the project's version."""
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", directory, PROJECT)
    (wheel,) = directory.glob("*.whl")
    bundle_libraries(wheel, arch, directory / "home/site", directory)
    link_environment(directory / "home")
    shutil.copytree(HERE / "scripts", directory / "scripts")
    shutil.copytree(PROJECT / "docs", directory / "doc/docs")
    shutil.copytree(PROJECT / "deploy/monitoring", directory / "doc/deploy/monitoring")
    shutil.copy(PROJECT / "README.md", directory / "doc")
    shutil.copy(PROJECT / "config/reconciler.toml", directory)
    # A bare name would prefer whatever /usr/local/bin holds.
    unit = (PROJECT / "systemd" / UNIT).read_text()
    (directory / UNIT).write_text(unit.replace("=reconciler ", "=/usr/bin/reconciler "))
    # The checkout's file modes must not decide who can run the command.
    subprocess.run(["chmod", "-R", "u=rwX,go=rX", directory / "home", directory / "doc"], check=True)
    return wheel.name.split("-")[1]


def main() -> None:
    native = "arm64" if platform.machine() in ("aarch64", "arm64") else "amd64"
    parser = argparse.ArgumentParser(prog="packaging/build", description="Builds the .deb and the .rpm.")
    parser.add_argument("--arch", choices=MACHINES, default=native, help="default: %(default)s")
    parser.add_argument("--format", choices=("deb", "rpm"), help="default: both")
    parser.add_argument("--release", default="1", help="the package's revision; default: %(default)s")
    parser.add_argument("--output", type=Path, default=PROJECT / "dist", help="default: dist/")
    args = parser.parse_args()

    output = args.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        version = stage(Path(directory), args.arch)
        for packager in [args.format] if args.format else ["deb", "rpm"]:
            subprocess.run(
                ["nfpm", "package", "-f", HERE / "nfpm.yaml", "-p", packager, "-t", output],
                cwd=directory,
                env=os.environ | {"ARCH": args.arch, "VERSION": version, "RELEASE": args.release},
                check=True,
            )


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"packaging/build: {error.cmd[0]} failed with status {error.returncode}")
