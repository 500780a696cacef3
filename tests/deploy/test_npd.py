"""The command in the node-problem-detector config keeps to the custom plugin protocol."""

import json

import pytest

from tests.rig import GPUS, devices_of

from .support import MONITORING

CONFIG = json.loads((MONITORING / "node-problem-detector.json").read_text())
(RULE,) = CONFIG["rules"]


def test_the_config_meets_the_conditions_that_the_detector_checks_at_start():
    assert RULE["condition"] in [condition["type"] for condition in CONFIG["conditions"]]
    assert int(RULE["timeout"].removesuffix("s")) <= int(CONFIG["pluginConfig"]["timeout"].removesuffix("s"))


@pytest.mark.kernel
def test_the_check_reports_a_loss_and_changes_nothing(rig):
    def check():
        done = rig.reconciler(*RULE["args"])
        (line,) = done.stdout.splitlines()
        assert 0 < len(line) <= CONFIG["pluginConfig"]["max_output_length"]
        return done.returncode

    container = rig.docker.run("--gpus", f"device={GPUS[0].uuid}")
    assert (check(), container.allowed()) == (0, devices_of(GPUS[0]))
    rig.systemctl("daemon-reload")
    assert (check(), container.allowed()) == (1, set())
    rig.reconciler.once()
    assert check() == 0
