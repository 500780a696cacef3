"""Every way of asking, side by side on one MIG node."""

from dataclasses import replace

import pytest

from .cases import MOFED, NOTHING, REQUESTS, SWARM
from .devices import INFINIBAND
from .setups import CDI, LEGACY, on

pytestmark = [pytest.mark.kernel, on(LEGACY + CDI)]


@pytest.fixture(autouse=True)
def containers(trial):
    trial.configure(swarm=True)
    trial.start(*REQUESTS)
    trial.start(replace(MOFED, gets=INFINIBAND) if trial.setup.mofed_takes_the_gpus else MOFED)
    trial.start(replace(SWARM, gets=NOTHING) if trial.setup.reads_only_the_variable else SWARM)


def test_the_daemon_restores_what_it_saw(trial):
    trial.seen_healthy()


def test_once_restores_what_it_can_prove(trial):
    # On v1 nothing shows that the other GPU's capabilities were closed, so a finding is right.
    report = trial.first_seen_after_a_loss(unsure=["mig-config-of-another-gpu"])

    if trial.rig.version == 1 and "user-namespace" in trial.subjects:
        assert trial.state(report, "user-namespace") == "unknown"
        assert trial.vouch_for("user-namespace").status == 0
        trial.check(doubted=["mig-monitor"])
