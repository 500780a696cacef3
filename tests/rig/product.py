"""The reconciler inside a rig, driven as an operator would."""

import shutil

from tests import patches
from tests.support import daemon
from tests.support.images import SITE_PACKAGES, VENV
from tests.support.product import CONFIG, LAUNCHER, UNIT, Installed, copy_package

from .sandbox import Process

__all__ = ["CONFIG", "UNIT", "Daemon", "Reconciler"]

# By version of Python. It is kept from one rig to the next, so that the product is compiled only once.
_bytecode = {}


class Daemon(Process, daemon.Daemon):
    def request(self, route):
        return self._sandbox.request(route)


class Reconciler(Installed):
    def install(self):
        package = self.node.path(f"{SITE_PACKAGES}/reconciler")
        copy_package(package)
        python = self.node.path("/usr/bin/python3").readlink().name
        if python not in _bytecode:
            self.node.run("python3", "-m", "compileall", "-q", f"{SITE_PACKAGES}/reconciler")
            _bytecode[python] = {pyc.relative_to(package): pyc.read_bytes() for pyc in package.rglob("*.pyc")}
        for name, code in _bytecode[python].items():
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            (package / name).write_bytes(code)
        self.node.write("/usr/local/bin/reconciler", LAUNCHER, 0o755)

    def command(self, patch=()):
        if not patch:
            return ["reconciler"]
        if not (copy := self.node.path(f"{SITE_PACKAGES}/tests/patches")).exists():
            shutil.copytree(patches.__path__[0], copy, ignore=shutil.ignore_patterns("__pycache__"))
        return patches.launcher(f"{VENV}/bin/python3", patch)

    def start(self, *options, patch=()):
        """`reconciler run`, once it has finished its first pass."""
        process = Daemon(self.node, (*self.command(patch), "run", *options))
        process.expected_crash = self.expected_crash
        return process.ready()
