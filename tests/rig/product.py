"""The reconciler inside a rig, driven as an operator would."""

from tests.support import daemon
from tests.support.daemon import paused
from tests.support.guest.loopback import PORT
from tests.support.images import SITE_PACKAGES
from tests.support.metrics import Metrics
from tests.support.product import CONFIG, LAUNCHER, UNIT, Installed, copy_package
from tests.support.report import Report
from tests.support.waiting import wait_until

from .sandbox import Process

__all__ = ["CONFIG", "UNIT", "Daemon", "Reconciler", "Report", "paused"]

# Kept from one rig to the next, so that only the files that changed are compiled again.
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
        for name, code in _bytecode.items():
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            (package / name).write_bytes(code)
        self._rig.run("python3", "-m", "compileall", "-q", f"{SITE_PACKAGES}/reconciler")
        _bytecode.update({path.relative_to(package): path.read_bytes() for path in package.rglob("*.pyc")})
        self._rig.write("/usr/local/bin/reconciler", LAUNCHER, 0o755)

    def __call__(self, *arguments):
        return self._rig.run("reconciler", *arguments, check=False)

    def start(self, *options, patch=""):
        """`reconciler run`, once it has finished its first pass. `patch` is Python that runs before it."""
        program = ("/opt/reconciler/bin/python3", "-c", f"{patch}\nfrom reconciler.cli import main\nmain()")
        process = Daemon(self._rig, (*(program if patch else ["reconciler"]), "run", *options))

        def ready():
            assert process.running, f"the daemon exited:\n{process.log}"
            return self.get("/readyz")[0] == 200

        wait_until(ready, lambda: f"/readyz:\n{process.log}")
        return process

    def get(self, route, *curl_options, port=PORT):
        """The status and body of a request to the daemon. The status is 0 if nothing answers."""
        curl = ("curl", "--silent", "--max-time", "20", "--write-out", "\n%{http_code}", *curl_options)
        output = self._rig.run(*curl, f"http://127.0.0.1:{port}{route}", check=False).stdout
        body, _, status = output.rpartition("\n")
        return int(status), body

    def scrape(self):
        status, body = self.get("/metrics")
        assert status == 200, f"/metrics answered {status}"
        return body
