"""The installed reconciler, used as an operator would: its unit, its commands and its metrics."""

import json
import re

from tests.qemu.container import Container
from tests.qemu.machine import Machine, wait_for

UNIT = "gpu-cgroup-reconciler.service"
CONFIG = "/etc/gpu-cgroup-reconciler/reconciler.toml"
PORT = 19195

# No sweep falls within a test, so events alone must do the work.
SETTINGS = {"source_timeout": 60, "sweep_interval": 3600}


class Reconciler:
    def __init__(self, machine: Machine):
        self.machine = machine
        self.running = False
        self.configure()

    def configure(self, **settings: object) -> None:
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in (SETTINGS | settings).items()]
        self.machine.write(CONFIG, "".join(lines))

    def start(self, **settings: object) -> None:
        self.configure(**settings)
        self.running = True
        self.machine.run(f"systemctl start {UNIT}")
        wait_for(lambda: self.machine.call("get", PORT, "/readyz") is not None, "the first pass")

    def stop(self) -> None:
        """Also fails the test if the daemon crashed, which a restart would otherwise hide."""
        if not self.running:
            return
        self.running = False
        state = self.machine.run(f"systemctl show -p NRestarts -p ActiveState {UNIT}")
        log = self.log()
        result = self.machine.run(f"systemctl stop {UNIT}; systemctl show --value -p Result {UNIT}")
        assert {*state.split(), result} == {"NRestarts=0", "ActiveState=active", "success"}
        assert "Traceback" not in log

    def log(self) -> str:
        invocation = f"$(systemctl show --value -p InvocationID {UNIT})"
        return self.machine.run(f"journalctl -q -o cat _SYSTEMD_INVOCATION_ID={invocation}")

    def metric(self, series: str) -> float | None:
        text = wait_for(lambda: self.machine.call("get", PORT, "/metrics"), "the metrics")
        found = re.search(rf"(?m)^gpu_cgroup_{re.escape(series)} (\S+)$", text)
        return found and float(found[1])

    def repairs(self, result: str = "repaired") -> float | None:
        return self.metric(f'repairs_total{{result="{result}"}}')

    def once(self, options: str = "") -> dict:
        """The JSON report, with the exit status under "status"."""
        done = self.machine.attempt(f"reconciler once --output json {options}")
        assert done.stdout, done.stderr
        print(done.stdout, done.stderr)
        return json.loads(done.stdout) | {"status": done.returncode}

    def audit(self, container: Container) -> dict:
        return entry(self.once("--dry-run"), container)


def entry(report: dict, container: Container) -> dict:
    found = [listed for listed in report["containers"] if listed["id"] == container.id]
    assert len(found) == 1, f"{container.name} should be listed once"
    return found[0]
