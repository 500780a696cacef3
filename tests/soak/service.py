"""Starts, signals and kills one node's daemon, and checks the log of each one that it started."""

import contextlib
import json
import os
import signal
from pathlib import Path

from tests.bench.guest import processes
from tests.rig import wait_until
from tests.rig.product import Daemon
from tests.support.report import Report

HISTORY_MEGABYTES = 1  # the least that is allowed, so that a long run reaches it
NO_SWEEP = 86400  # a sweep would repair a loss whose event the daemon missed


def _host_pid(rig, pid):
    """Of a process that we started in the rig, where its number is `pid`."""
    namespace = os.readlink(f"/proc/{rig.init_pid}/ns/pid")

    def find():
        for member in processes.family(os.getpid()):
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{member}/status").read_text()
                numbers = status.partition("NSpid:")[2].splitlines()[0].split()
                if numbers[-1] == str(pid) and os.readlink(f"/proc/{member}/ns/pid") == namespace:
                    return member
        return None

    return wait_until(find, f"process {pid} of the rig to show on the host")


def _entries(log):
    """Each whole line, with its fields. A kill can cut the last line short."""
    for line in log.split("\n")[:-1]:
        yield line, json.loads(line) if line.startswith("{") else {"level": "error"}


def _is_provoked(fields):
    """Whether the soak causes this error: by stopping dockerd, erasing a trace, or giving pods one GPU."""
    return fields.get("code") in ("undescribed", "unproven-devices", "gpu-shared")


class Service:
    def __init__(self, rig, prevent, counts):
        self._rig, self._prevent, self._counts = rig, prevent, counts
        self.process = self.host_pid = None  # None while no daemon runs
        self.is_ready = False
        self.logs, self.errors = [], []
        self.configure()

    def configure(self, sweep_interval=NO_SWEEP):
        fixed = {"log_format": "json", "public_status": "full", "history_megabytes": HISTORY_MEGABYTES}
        self._rig.reconciler.configure(prevent=self._prevent, sweep_interval=sweep_interval, **fixed)

    def start(self):
        """It does not wait, so the node goes on changing while the daemon starts."""
        if not self.process:
            self.process = Daemon(self._rig, ("reconciler", "run"))
            self.host_pid = _host_pid(self._rig, self.process.pid)

    def wait_until_ready(self):
        def is_ready():
            self.check_alive()
            return self.is_ready or self._rig.reconciler.request("/readyz")[0] == 200

        self.start()
        self.is_ready = wait_until(is_ready, "the daemon to be ready")

    def check_alive(self):
        assert self.process.running, f"the daemon exited by itself, with status {self.process.wait()}"

    def send(self, number):
        """Directly, since running `kill` in the rig would take longer than a repair does."""
        os.kill(self.host_pid, number)

    @contextlib.contextmanager
    def held(self):
        """Keeps the daemon stopped, so that it meets all that happened meanwhile at once."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.send(signal.SIGCONT)
            self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.check_alive()
        self.send(signal.SIGKILL)
        self.note_killed()

    def note_killed(self):
        self._counts["SIGKILLs of the daemon"] += 1
        self._reap()

    def stop(self):
        self.send(signal.SIGTERM)
        status = self._reap()
        assert status == 0, f"the daemon exited with status {status} on SIGTERM"

    def _reap(self):
        status, log = self.process.wait(), self.process.log
        self.process, self.host_pid, self.is_ready = None, None, False
        self.logs.append(log)
        for line, fields in _entries(log):
            if fields["level"] == "error" and not _is_provoked(fields):
                self.errors.append(line)
            self._counts["repairs in the daemon's log"] += fields.get("result") == "repaired"
        return status

    def all_logs(self):
        return [*self.logs, self.process.log] if self.process else self.logs

    def changed_containers(self):
        """The short ids of those that any daemon has repaired or protected."""
        entries = (fields for log in self.all_logs() for _, fields in _entries(log))
        return {fields["id"] for fields in entries if fields.get("result") in ("repaired", "prevented")}

    def report(self):
        self.check_alive()
        status, body = self._rig.reconciler.request("/status")
        assert status == 200, f"/status answered {status}"
        return Report(json.loads(body), status)
