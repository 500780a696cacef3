"""A daemon with a stderr of the test's choosing. Its port is fixed, since its log may never say it."""

import contextlib
import socket
import subprocess

from tests.rig.waiting import wait_until
from tests.workbench.bench import Daemon


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class _Launched(Daemon):
    port = None

    def __init__(self, process, port):
        self.process, self.port = process, port

    def ready(self):
        def answers():
            assert self.process.poll() is None, "the daemon has exited"
            with contextlib.suppress(OSError):
                return self.get("/readyz")

        wait_until(answers, "readiness")
        return self


@contextlib.contextmanager
def launched(bench, *, stderr=None, patch=(), **settings):
    """It does not wait for the daemon to be ready."""
    port = free_port()
    bench.configure(listen=f"127.0.0.1:{port}", **settings)
    with subprocess.Popen(bench.command("run", patch=patch), stderr=stderr) as process:
        try:
            yield _Launched(process, port)
        finally:
            process.kill()
