"""The installed reconciler, used as an operator would: its unit, its commands and its metrics."""

import signal
import subprocess

from tests.qemu.machine import Machine, wait_for
from tests.support import product
from tests.support.crashes import assert_no_crash
from tests.support.daemon import Daemon

UNIT = product.UNIT.name


class Reconciler(product.Installed, Daemon):
    def __init__(self, machine: Machine):
        # No sweep falls within a test, so events alone must do the work.
        super().__init__(machine, source_timeout=60, sweep_interval=3600)
        self.running = False
        self.configure()

    def __call__(self, *arguments: str) -> subprocess.CompletedProcess:
        done = super().__call__(*arguments)
        print(done.stdout, done.stderr)
        return done

    def start(self, **settings: object) -> "Reconciler":
        self.configure(**settings)
        self.running = True
        self.node.run(f"systemctl start {UNIT}")
        return self.ready()

    def send_signal(self, number: int) -> None:
        self.node.run(f"systemctl kill --kill-who=main --signal={int(number)} {UNIT}")

    def stop(self, number: int = signal.SIGTERM) -> int | None:
        """Also fails the test if the daemon crashed, which a restart would otherwise hide."""
        if not self.running:
            return None
        self.running = False
        state = self.node.run(f"systemctl show -p NRestarts -p ActiveState {UNIT}")
        log = self.log
        if number != signal.SIGTERM:
            self.send_signal(number)
        result = self.node.run(f"systemctl stop {UNIT}; systemctl show --value -p Result {UNIT}")
        assert set(state.split()) == {"NRestarts=0", "ActiveState=active"}
        assert_no_crash(log, expected=self.expected_crash)
        if number != signal.SIGTERM:
            # systemd may have begun a restart, which must not count against the next start.
            self.node.attempt(f"systemctl reset-failed {UNIT}")
            return -number
        assert result == "success"
        return 0

    @property
    def log(self) -> str:
        invocation = f"$(systemctl show --value -p InvocationID {UNIT})"
        return self.node.run(f"journalctl -q -o cat _SYSTEMD_INVOCATION_ID={invocation}")

    def get(self, route: str) -> str:
        """Under emulation a request can run out of time, so it is tried again."""
        return wait_for(lambda: (answer := self.request(route))[0] == 200 and answer[1], route)
