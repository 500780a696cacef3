"""`reconciler run` as a child of the test, on a loopback port."""

import re
import secrets
import signal
import subprocess

from tests.support import daemon
from tests.support.guest import loopback
from tests.support.waiting import PATIENCE, wait_until


class Daemon(daemon.Daemon):
    def __init__(self, command, folder, port=None, stderr=None):
        """Its log tells the port and its readiness, so with another `stderr` it needs a fixed `port`."""
        self._log = folder / f"daemon-{secrets.token_hex(4)}.log"
        self._last_log, self._port = "", port
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=stderr or log)

    @property
    def log(self):
        if self._log.exists():
            self._last_log = self._log.read_text()
        return self._last_log

    @property
    def running(self):
        return self.process.poll() is None

    def _is_ready(self):
        return super()._is_ready() if self._port else re.search(r'ready"?(}|$)', self.log, re.M)

    @property
    def port(self):
        return self._port or int(
            wait_until(lambda: re.findall(r"serving metrics on 127.0.0.1:(\d+)", self.log), "a port")[-1]
        )

    def request(self, route):
        return loopback.get(route, self.port)

    def send_signal(self, number):
        self.process.send_signal(number)

    def stop(self, number=signal.SIGTERM):
        self.send_signal(number)
        self.send_signal(signal.SIGCONT)
        return self.process.wait(PATIENCE)
