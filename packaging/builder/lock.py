"""Writes the lock files: versions and hashes, and no address."""

import argparse
import asyncio
import json
import sys
import tempfile
import tomllib
from pathlib import Path

import rattler
from rattler.exceptions import SolverError

from builder import conda, pip
from builder.project import ARCHES, CHECKOUT, GLIBC, LOCKS, PYTHON, Arch, BuildError

# The last release that runs on Python 3.9.
RATTLER = "py-rattler==0.25.0"
# What a machine needs to build and to test. The nodes need only GLIBC.
BUILD_GLIBC = "2.28"
# Newer builds of the sysroot need an x86-64-v2 or -v3 processor.
IMAGE_GLIBC = "2.28"

# What the tests run. These programs need no library, so their dependencies are left out.
TEST_PROGRAMS = {
    "cluster": (
        "etcd ==3.4.16",
        "kubernetes-server ==1.34.3",
        "kubernetes-client ==1.34.3",
        "kubernetes-helm ==4.2.0",
    ),
    "helm3": ("kubernetes-helm ==3.19.0",),
    "nomad": ("nomad ==1.11.3",),
    # Debian's build leaves out the discovery of Kubernetes' pods.
    "prometheus": ("prometheus ==2.34.0",),
}

HEADER = "# Written by packaging/lock. The hashes are those of the wheels for x86-64 and arm64.\n"


def resolve_wheels(requirements: list[str], glibc: str, pins: list[str]) -> dict[str, set[str]]:
    """Each pin and its hashes. Both architectures get the same releases."""
    hashes: dict[str, set[str]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        constraints = Path(scratch, "constraints.txt")
        for arch in ARCHES.values():
            constraints.write_text("\n".join([*pins, *hashes]))
            options = "--dry-run", f"--constraint={constraints}"
            for wheel in pip.install(Path(scratch), arch, glibc, *options, *requirements):
                pin = f"{pip.name(wheel)}=={wheel['metadata']['version']}"
                hashes.setdefault(pin, set()).add(pip.sha256(wheel))
    return hashes


def lock_wheels() -> dict[str, str]:
    pyproject = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    backend = pyproject["build-system"]["requires"]
    product = pyproject["project"]["dependencies"]
    development = pyproject["project"]["optional-dependencies"]["dev"]

    bundle = resolve_wheels(product, GLIBC, [])
    pins = [*bundle, RATTLER]
    locks = {
        "bundle.txt": bundle,
        "bootstrap.txt": resolve_wheels([RATTLER], BUILD_GLIBC, []),
        "tools.txt": resolve_wheels(["py-rattler", "click", "pyelftools", *backend], BUILD_GLIBC, pins),
        # The tests run on the releases that are shipped. hatchling needs `editables` for .venv.
        "dev.txt": resolve_wheels([*product, *development, *backend, "editables"], BUILD_GLIBC, pins),
    }
    return {name: _requirements_file(hashes) for name, hashes in locks.items()}


def _requirements_file(hashes: dict[str, set[str]]) -> str:
    lines = [[pin, *(f"--hash=sha256:{one}" for one in sorted(hashes[pin]))] for pin in sorted(hashes)]
    return HEADER + "".join(" ".join(words) + "\n" for words in lines)


def solve(specs: list[str], arch: Arch, glibc: str, *constraints: str) -> dict[str, rattler.RepoDataRecord]:
    system = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), "0")
        for name, version in {"__glibc": glibc, "__linux": "3.10", "__unix": "0"}.items()
    ]
    platforms = [rattler.Platform(arch.conda), rattler.Platform("noarch")]
    records = asyncio.run(
        rattler.solve(
            [conda.channel()], specs, platforms=platforms, virtual_packages=system, constraints=constraints
        )
    )
    return {record.name.normalized: record for record in records}


def solve_if_offered(spec: str, arch: Arch) -> dict[str, rattler.RepoDataRecord]:
    try:
        return solve([spec], arch, BUILD_GLIBC)
    except SolverError:
        print(f"note: conda-forge has no {spec} that runs on {arch.name}", file=sys.stderr)
        return {}


def conda_groups(arch: Arch) -> dict[str, list[rattler.RepoDataRecord]]:
    # One build of SQLite links ICU, which alone is 40 MB.
    python = solve([f"python {PYTHON}.* *_cp{PYTHON.replace('.', '')}"], arch, GLIBC, "icu <0a0")
    sysroot = f"sysroot_{arch.conda}"
    image = solve([f"{sysroot} {IMAGE_GLIBC}.*", "tzdata", "ca-certificates"], arch, IMAGE_GLIBC)
    groups = {
        "python": list(python.values()),
        "image": [image[name] for name in (sysroot, "tzdata", "ca-certificates")],
        "oldest-glibc": [solve([f"{sysroot} {GLIBC}.*"], arch, GLIBC)[sysroot]],
    }
    tools = {f"strip-{target.name}": f"binutils_impl_{target.conda}" for target in ARCHES.values()}
    for group, spec in (tools | {"rpmbuild": "rpm-tools >=4.20,<5"}).items():
        # Only a compiler needs these.
        unused = ("sysroot_", "kernel-headers_")
        groups[group] = [
            it for name, it in solve_if_offered(spec, arch).items() if not name.startswith(unused)
        ]
    for group, specs in TEST_PROGRAMS.items():
        records = [solve_if_offered(spec, arch).get(spec.split()[0]) for spec in specs]
        groups[group] = list(filter(None, records)) if all(records) else []
    return groups


def lock_conda() -> str:
    lock: dict[str, dict[str, dict[str, str]]] = {}
    for arch in ARCHES.values():
        for group, records in conda_groups(arch).items():
            hashes = lock.setdefault(group, {}).setdefault(arch.conda, {})
            for record in records:
                if not record.sha256:
                    raise BuildError(
                        f"the channel gives no SHA-256 for {record.file_name}. Try another mirror."
                    )
                hashes[f"{record.subdir}/{record.file_name}"] = record.sha256.hex()
    return json.dumps(lock, indent=2, sort_keys=True) + "\n"


def main() -> None:
    argparse.ArgumentParser(prog="packaging/lock", description=__doc__).parse_args()
    for name, text in (lock_wheels() | {conda.LOCK.name: lock_conda()}).items():
        (LOCKS / name).write_text(text)


if __name__ == "__main__":
    try:
        main()
    except (BuildError, SolverError, rattler.exceptions.GatewayError) as error:
        sys.exit(f"error: {error}")
