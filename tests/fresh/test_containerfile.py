"""`docker build` of deploy/Containerfile gives the files of the image that packaging/build makes."""

import sys
import tarfile

import pytest

from builder.conda import DOWNLOADS
from builder.project import CHECKOUT, LOCKS, PYTHON
from tests.deploy.support import run
from tests.rig.image import bare_root
from tests.support import packages

pytestmark = pytest.mark.kernel

# A rig has no network, so the base holds what the build would download.
MAKE_BASE = """
tar -c -C /bare . -C / wheels src/build/downloads |
    docker import --change 'ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels' - base
"""


def contents(file):
    with tarfile.open(file) as tar:
        return {
            member.name: (member.mode, member.linkname, member.isfile() and tar.extractfile(member).read())
            for member in tar
        }


def test_docker_builds_the_same_files(boot, tmp_path):
    image, wheels, out = packages.artifact("image"), tmp_path / "wheels", tmp_path / "out"
    out.mkdir()
    for lock, python in {"bootstrap.txt": "3.9", "tools.txt": PYTHON, "bundle.txt": PYTHON}.items():
        options = f"--python-version={python}", "--only-binary=:all:", "--no-deps", f"--dest={wheels}"
        run(sys.executable, "-m", "pip", "download", *options, f"--requirement={LOCKS / lock}")
    share = {
        bare_root("bullseye"): "/bare",
        wheels: "/wheels",
        DOWNLOADS: "/src/build/downloads",
        CHECKOUT: "/clone",
        image.parent: "/packages",
        out: "/out",
    }
    rig = boot(product=False, share=share)
    loaded = rig.docker("load", "--quiet", f"--input=/packages/{image.name}").split()[-1]
    rig.sh(MAKE_BASE)
    build = "docker build --network=none --build-arg=BASE=base -f deploy/Containerfile -t built ."
    rig.sh(f"cd /clone; {build}", timeout=900)

    assert rig.docker("run", "--rm", "--network=none", "built", "--version")
    for name, tag in {"built": "built", "loaded": loaded}.items():
        rig.sh('docker export "$(docker create "$1")" >"/out/$2.tar"', tag, name)
    built, expected = contents(out / "built.tar"), contents(out / "loaded.tar")
    assert [name for name in built.keys() | expected.keys() if built.get(name) != expected.get(name)] == []
