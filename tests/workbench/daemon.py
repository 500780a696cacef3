"""`reconciler run` as a child of the test, on a loopback port of its own choosing."""

import re
import secrets
import signal
import subprocess
import urllib.request

from tests.support import daemon
from tests.support.waiting import PATIENCE, wait_until


class Daemon(daemon.Daemon):
    def __init__(self, command, folder):
        self._log = folder / f"daemon-{secrets.token_hex(4)}.log"
        self._last_log = ""
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log)

    @property
    def log(self):
        if self._log.exists():
            self._last_log = self._log.read_text()
        return self._last_log

    def ready(self):
        wait_until(
            lambda: re.search(r'ready"?(}|$)', self.log, re.M) or self.process.poll() is not None, "readiness"
        )
        assert self.process.poll() is None, self.log
        return self

    @property
    def port(self):
        return int(
            wait_until(lambda: re.findall(r"serving metrics on 127.0.0.1:(\d+)", self.log), "a port")[-1]
        )

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.port}{path}", timeout=30) as response:
            return response.read().decode()

    def scrape(self):
        return self.get("/metrics")

    def send_signal(self, number):
        self.process.send_signal(number)

    def stop(self, number=signal.SIGTERM):
        self.send_signal(number)
        self.send_signal(signal.SIGCONT)
        return self.process.wait(PATIENCE)
