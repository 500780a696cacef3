"""The reconciler inside a rig, driven as an operator would."""

import contextlib
import http.client
import shutil

from tests import patches
from tests.support import daemon
from tests.support.daemon import paused
from tests.support.guest.loopback import PORT
from tests.support.images import SITE_PACKAGES, VENV
from tests.support.metrics import Metrics
from tests.support.product import CONFIG, LAUNCHER, UNIT, Installed, copy_package
from tests.support.report import Report
from tests.support.waiting import wait_until

from .sandbox import Process

__all__ = ["CONFIG", "UNIT", "Daemon", "Reconciler", "Report", "paused"]

# By version of Python. It is kept from one rig to the next, so that the product is compiled only once.
_bytecode = {}


class Daemon(Process, daemon.Daemon):
    def scrape(self):
        return self._sandbox.reconciler.scrape()


class Reconciler(Installed, Metrics):
    """Its metrics are those of whichever daemon has the default port, however that was started."""

    def __init__(self, rig):
        super().__init__(rig.write)
        self._rig = rig

    def install(self):
        package = self._rig.path(f"{SITE_PACKAGES}/reconciler")
        copy_package(package)
        python = self._rig.path("/usr/bin/python3").readlink().name
        if python not in _bytecode:
            self._rig.run("python3", "-m", "compileall", "-q", f"{SITE_PACKAGES}/reconciler")
            _bytecode[python] = {pyc.relative_to(package): pyc.read_bytes() for pyc in package.rglob("*.pyc")}
        for name, code in _bytecode[python].items():
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            (package / name).write_bytes(code)
        self._rig.write("/usr/local/bin/reconciler", LAUNCHER, 0o755)

    def command(self, patch=()):
        if not patch:
            return ["reconciler"]
        if not (copy := self._rig.path(f"{SITE_PACKAGES}/tests/patches")).exists():
            shutil.copytree(patches.__path__[0], copy, ignore=shutil.ignore_patterns("__pycache__"))
        return patches.launcher(f"{VENV}/bin/python3", patch)

    def __call__(self, *arguments, patch=()):
        return self._rig.run(*self.command(patch), *arguments, check=False)

    def start(self, *options, patch=()):
        """`reconciler run`, once it has finished its first pass."""
        process = Daemon(self._rig, (*self.command(patch), "run", *options))

        def ready():
            assert process.running, f"the daemon exited:\n{process.log}"
            return self.get("/readyz")[0] == 200

        wait_until(ready, lambda: f"/readyz:\n{process.log}")
        return process

    def get(self, route, port=PORT, method="GET"):
        """The status and body of a request to the daemon. The status is 0 if nothing answers."""
        try:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.sock = self._rig.connect(port)
                connection.request(method, route)
                response = connection.getresponse()
                return response.status, response.read().decode()
        except (OSError, http.client.HTTPException):
            return 0, ""

    def scrape(self):
        status, body = self.get("/metrics")
        assert status == 200, f"/metrics answered {status}"
        return body
