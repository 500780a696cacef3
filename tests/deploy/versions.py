"""Another build of this checkout, to upgrade from."""

import os

from builder.project import CHECKOUT
from tests.rig.image import CACHE, cached
from tests.support import packages

from .support import run


def earlier(kind):
    """Its release number is 0. It costs a build, so it is for LONG_TESTS. The tarball's date differs too."""

    def build(out):
        formats = ("--format=deb", "--format=rpm", "--format=tar")
        command = (CHECKOUT / "packaging/build", "--release=0", *formats, f"--output={out}")
        run("env", "SOURCE_DATE_EPOCH=1700000000", *command)

    # `packages` deletes this folder with its own old ones.
    folder = cached("amd64-earlier", [packages.built().name], build, CACHE / "packages")
    os.utime(folder)
    (file,) = folder.glob(f"*{packages.SUFFIXES[kind]}")
    return file
