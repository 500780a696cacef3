"""The bundled software: its licence notices, and the bill of materials in CycloneDX."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from builder import conda, pip
from builder.project import NAME, BuildError

NOTICES = "THIRD-PARTY-NOTICES.txt"
SBOM = "sbom.cdx.json"

# Where a conda package keeps its notices, if not in info/licenses/: a package's name and a glob.
ELSEWHERE = {
    # Its own text is an exception to the GPL, which it does not hold.
    "libgcc": [("libgcc", "share/licenses/*/*"), ("readline", "info/licenses/COPYING")],
    "libsqlite": [("libsqlite", "include/sqlite3.h")],
    "sysroot_linux-64": [("sysroot_linux-64", "*/sysroot/usr/share/licenses/glibc/*")],
    "sysroot_linux-aarch64": [("sysroot_linux-aarch64", "*/sysroot/usr/share/licenses/glibc/*")],
}


class Component(NamedTuple):
    name: str
    version: str
    purl: str
    sha256: str  # of the download that it came from
    licence: str
    notices: list[str]


def _read(file: Path) -> str:
    """A notice. Of a source file, that is the comment at its top."""
    text = file.read_text(errors="replace")
    if file.suffix == ".h":
        return text.partition("*" * 10)[0]
    return text.partition("\n\n")[0] if file.suffix == ".py" else text


def _notices(name: str, files: list[Path]) -> list[str]:
    texts = [_read(file) for file in files if file.is_file()]
    if not texts:
        raise BuildError(f"{name} comes with no licence notice. Find it, and name it in builder/notices.py.")
    return texts


def of_conda(package: conda.Package, others: list[conda.Package]) -> Component:
    folders = {other.name: other.folder for other in others}
    places = ELSEWHERE.get(package.name, [(package.name, "info/licenses/**/*")])
    files = [file for name, glob in places for file in sorted(folders[name].glob(glob))]
    qualifiers = f"build={package.build}&channel=conda-forge&subdir={package.subdir}"
    purl = f"pkg:conda/{package.name}@{package.version}?{qualifiers}"
    notices = _notices(package.name, files)
    return Component(package.name, package.version, purl, package.sha256, package.licence, notices)


def of_wheel(wheel: dict[str, Any], site: Path) -> Component:
    metadata = wheel["metadata"]
    name, version = pip.name(wheel), metadata["version"]
    (info,) = site.glob(f"{name.replace('-', '_')}-{version}.dist-info", case_sensitive=False)
    files = sorted([*info.glob("licenses/**/*"), *info.glob("LICEN[CS]E*")])
    notices = _notices(name, [site / "pynvml.py"] if name == "nvidia-ml-py" else files)
    licence = metadata.get("license_expression") or metadata.get("license", "").partition("\n")[0]
    return Component(name, version, f"pkg:pypi/{name}@{version}", pip.sha256(wheel), licence, notices)


def write(folder: Path, version: str, components: list[Component]) -> None:
    components = sorted(components)
    parts = [f"{NAME} {version} is shipped with the software below. These terms apply to that software only."]
    for component in components:
        heading = f"{component.name} {component.version}\n{component.purl}\n{component.licence}".strip()
        parts += [f"{'=' * 79}\n{heading}\n{'=' * 79}", *(notice.strip() for notice in component.notices)]
    (folder / NOTICES).write_text("\n\n".join(parts) + "\n")

    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {"component": {"type": "application", "bom-ref": NAME, "name": NAME, "version": version}},
        "components": [_entry(component) for component in components],
        "dependencies": [{"ref": NAME, "dependsOn": [component.purl for component in components]}],
    }
    (folder / SBOM).write_text(json.dumps(document, indent=2) + "\n")


def _entry(component: Component) -> dict[str, object]:
    return {
        "type": "library",
        "bom-ref": component.purl,
        "name": component.name,
        "version": component.version,
        "purl": component.purl,
        "hashes": [{"alg": "SHA-256", "content": component.sha256}],
        # By name, since not every project states its licence in SPDX's terms.
        "licenses": [{"license": {"name": component.licence}}] if component.licence else [],
    }
