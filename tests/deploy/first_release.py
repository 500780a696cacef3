"""The first release's .deb and .rpm: its files as its own build lays them out, and its scripts.

It packed them with a copy of nfpm that we no longer use, so dpkg-deb and rpmbuild do that here, following its
nfpm.yaml. The libraries are for Python 3.11 alone.
"""

import importlib.util
import shutil
import subprocess
import tempfile
from pathlib import Path

import uv

from builder.project import ARCHES
from tests import released
from tests.rig.image import cached

from .support import CONFIG, HOME, NAME, UNIT, rpmbuild, run

VERSION = "0.1.0"

# Where each part of its staging directory goes.
CONTENTS = {
    "home": HOME,
    "doc": f"/usr/share/doc/{NAME}",
    "scripts/launcher": "/usr/bin/reconciler",
    UNIT: f"/usr/lib/systemd/system/{UNIT}",
    "reconciler.toml": CONFIG,
}

CONTROL = """\
Package: {name}
Version: {version}-1
Architecture: {arch}
Maintainer: {name} maintainers
Depends: python3.14 | python3.13 | python3.12 | python3.11, libc6 (>= 2.28), libgcc-s1, procps
Description: The first release
"""

SPEC = """\
Name: {name}
Version: {version}
Release: 1
Summary: The first release
License: none
AutoReqProv: no
%description
%post -f {scripts}/postinstall
%preun -f {scripts}/preremove
%files
{home}
/usr/share/doc/{name}
/usr/bin/reconciler
/usr/lib/systemd/system/{unit}
%dir /etc/{name}
%config(noreplace) {config}
"""


def folder(arch):
    """Holds first.deb and first.rpm."""
    return cached("first-release", [arch, Path(__file__).read_text()], lambda out: _build(arch, out))


def _build(arch, out):
    with tempfile.TemporaryDirectory() as directory:
        work = Path(directory)
        stage, root = _stage(arch, work), work / "root"
        for source, target in CONTENTS.items():
            (root / target[1:]).parent.mkdir(parents=True, exist_ok=True)
            (stage / source).rename(root / target[1:])
        (root / "usr/bin/reconciler").chmod(0o755)
        run("chmod", "-R", "u=rwX,go=rX", root)
        _pack_rpm(arch, root, stage / "scripts", out / "first.rpm")
        _pack_deb(arch, root, stage / "scripts", out / "first.deb")


def _stage(arch, work):
    released.unpack(work / "source", ".")
    spec = importlib.util.spec_from_file_location("assemble", work / "source/packaging/assemble.py")
    assemble = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(assemble)
    assemble.PYTHONS = ("3.11",)
    assemble.uv = lambda *arguments: subprocess.run([uv.find_uv_bin(), "--quiet", *arguments], check=True)
    (work / "stage").mkdir()
    assert assemble.stage(work / "stage", arch) == VERSION
    return work / "stage"


def _pack_rpm(arch, root, scripts, target):
    text = SPEC.format(name=NAME, version=VERSION, scripts=scripts, home=HOME, unit=UNIT, config=CONFIG)
    rpmbuild(text, target, f"--target={ARCHES[arch].machine}", f"--buildroot={root}")


def _pack_deb(arch, root, scripts, target):
    control = root / "DEBIAN"
    control.mkdir(mode=0o755)
    (control / "control").write_text(CONTROL.format(name=NAME, version=VERSION, arch=arch))
    (control / "conffiles").write_text(f"{CONFIG}\n")
    for name, script in {"postinst": "postinstall", "prerm": "preremove", "postrm": "postremove"}.items():
        shutil.copy(scripts / script, control / name)
        (control / name).chmod(0o755)
    # The real one has zstd, which Debian 11 cannot unpack.
    run("dpkg-deb", "--root-owner-group", "-Znone", "--build", root, target)
