"""Every way of asking, side by side on one MIG node."""

from dataclasses import replace

import pytest

from tests.e2e.steps import start_daemon

from .cases import MOFED, NOTHING, REQUESTS, SWARM
from .devices import INFINIBAND
from .setups import CDI, LEGACY, REAL_LEGACY, on

pytestmark = pytest.mark.kernel


def start_all(trial):
    trial.configure(swarm=True)
    trial.start(*REQUESTS)
    trial.start(replace(MOFED, gets=INFINIBAND) if trial.setup.mofed_takes_the_gpus else MOFED)
    trial.start(replace(SWARM, gets=NOTHING) if trial.setup.reads_only_the_variable else SWARM)


@on(REAL_LEGACY + CDI)
def test_the_daemon_restores_what_it_saw(trial):
    start_all(trial)
    trial.seen_healthy()


@on(LEGACY)
def test_a_running_daemon_sees_the_whole_grant_and_disturbs_no_start(trial):
    # The hook grants one device at a time, so a look during a start would find only a part.
    daemon = start_daemon(trial.rig)
    start_all(trial)
    assert not trial.rig.reconciler.metric("repairs_total")
    trial.seen_healthy(daemon=daemon)


@on(LEGACY + CDI)
def test_once_restores_what_it_can_prove(trial):
    start_all(trial)
    # On v1 nothing shows that the other GPU's capabilities were closed, so a finding is right.
    report = trial.first_seen_after_a_loss(unsure=["mig-config-of-another-gpu"])

    if trial.rig.version == 1 and "user-namespace" in trial.subjects:
        assert trial.state(report, "user-namespace") == "unknown"
        assert trial.vouch_for("user-namespace").status == 0
        trial.check(doubted=["mig-monitor"])
