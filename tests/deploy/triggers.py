"""Two small packages in each format. With `trigger` installed, installing `bystander` reloads systemd.

The .rpm has file triggers at the same three points as RHEL 8's and 9's systemd. Debian 11 to 13 have no such
trigger, so the .deb stands for a derivative that adds one.
"""

import tempfile
from pathlib import Path

from tests.rig.image import cached

from .support import rpmbuild, run

UNITS = "/usr/lib/systemd/system"
RPM_TRIGGERS = ("transfiletriggerin", "filetriggerpostun", "transfiletriggerpostun")


def folder():
    return cached("triggers", [Path(__file__).read_text()], _build)


def _build(out):
    reloads = "".join(
        f"%{kind} -- {UNITS} /etc/systemd/system\nsystemctl daemon-reload\n" for kind in RPM_TRIGGERS
    )
    _rpm(out, "trigger", f"{reloads}%files\n")
    _rpm(
        out,
        "bystander",
        f"%install\ninstall -D -m 644 /dev/null %buildroot{UNITS}/a.service\n%files\n{UNITS}/*\n",
    )
    postinst = '#!/bin/sh\n[ "$1" != triggered ] || systemctl daemon-reload\n'
    _deb(out, "trigger", {"DEBIAN/triggers": f"interest-noawait {UNITS}\n", "DEBIAN/postinst": postinst})
    _deb(out, "bystander", {f"{UNITS[1:]}/a.service": ""})


def _rpm(out, name, sections):
    header = f"Name: {name}\nVersion: 1\nRelease: 1\nSummary: A test\nLicense: none\nBuildArch: noarch\n"
    rpmbuild(f"{header}%description\n{sections}", out / f"{name}.rpm")


def _deb(out, name, files):
    control = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: A test\n"
    with tempfile.TemporaryDirectory() as root:
        for path, text in {"DEBIAN/control": control, **files}.items():
            Path(root, path).parent.mkdir(parents=True, exist_ok=True)
            Path(root, path).write_text(text)
        run("chmod", "-R", "755", root)
        run("dpkg-deb", "--root-owner-group", "-Znone", "--build", root, out / f"{name}.deb")
