"""The .rpm, made by rpmbuild: the machine's own, or else conda-forge's."""

import shutil
from pathlib import Path
from string import Template

from builder import archive, layout, tools
from builder.bundle import Bundle
from builder.project import DESCRIPTION, GLIBC, NAME, PACKAGING, SUMMARY, BuildError

SCRIPTS = ("postinstall", "preremove", "posttrans")

MACROS = {
    # What rpm 4.11 reads.
    "_binary_payload": "w6.gzdio",
    "_rpmformat": "4",
    "_binary_filedigest_algorithm": "8",  # SHA-256: a node in FIPS mode refuses MD5
    # A distribution's own steps would change the files or add to them.
    "__os_install_post": "%{nil}",
    "_build_id_links": "none",
    "debug_package": "%{nil}",
    # conda-forge's rpmbuild expects these in /usr/bin, and Debian 11 has them in /bin.
    **{f"__{program}": program for program in ("chmod", "mkdir", "rm")},
    "__mkdir_p": "mkdir -p",
    # Nothing of this machine or this moment.
    "_buildhost": "localhost",
    "use_source_date_epoch_as_buildtime": "1",
    "source_date_epoch_from_changelog": "0",
}


def build(bundle: Bundle, release: str, date: int, scratch: Path) -> Path:
    rpmbuild = shutil.which("rpmbuild") or tools.fetch("rpmbuild", "rpmbuild", scratch)
    if not rpmbuild:
        raise BuildError(
            "the .rpm needs rpmbuild. Install rpm (Debian) or rpm-build (RHEL), or use --format."
        )
    root = scratch / "root"
    layout.package(bundle, root, "site-functions", date)
    archive.settle(root, date)

    scripts = {name: (PACKAGING / "scripts" / name).read_text().replace("%", "%%") for name in SCRIPTS}
    about = {"name": NAME, "summary": SUMMARY, "description": DESCRIPTION, "glibc": GLIBC}
    template = Template((PACKAGING / "files/package.spec").read_text())
    spec = scratch / "package.spec"
    spec.write_text(template.substitute(about | scripts, version=bundle.version, release=release))

    places = {"staged": root, "_topdir": scratch, "_tmppath": scratch, "_dbpath": scratch / "database"}
    defines = [f"--define={name} {value}" for name, value in (MACROS | places).items()]
    target = f"--target={bundle.arch.machine}-linux"
    tools.run(
        rpmbuild, "-bb", "--quiet", "--nodeps", target, *defines, spec, env={"SOURCE_DATE_EPOCH": str(date)}
    )
    (package,) = scratch.glob("RPMS/*/*.rpm")
    return package
