"""The toolkit's config decided what a container got at its start. Today's config changes nothing."""

from dataclasses import replace

import pytest

from tests.e2e.steps import repair_once
from tests.rig import CONTROL, GPUS, devices_of

from .cases import ACCEPTED, NOTHING, REFUSED, Case, docker, visible
from .setups import CDI, LEGACY, on

pytestmark = pytest.mark.kernel

HARDENING = "accept-nvidia-visible-devices-envvar-when-unprivileged"

BY_VARIABLE = Case("variable", visible(GPUS[0].uuid), devices_of(GPUS[0]))
BY_REQUEST = Case("gpus", docker("--gpus=device=1"), devices_of(GPUS[1]), hook=True)
# Under `no-cgroups` the hook mounts the nodes and opens none.
CLOSED_VARIABLE = Case("closed-variable", visible("all"), NOTHING)
CLOSED_REQUEST = Case("closed-gpus", docker("--gpus=device=2"), NOTHING)
OPENED_BY_HAND = Case(
    "opened-by-hand",
    visible("all", f"--device={GPUS[2].path}", "--device=/dev/nvidiactl"),
    {GPUS[2].number, CONTROL},
)


@on(LEGACY + CDI)
@pytest.mark.parametrize("observer", ["daemon", "once"])
def test_a_refused_request_is_not_made_up_for(trial, observer):
    trial.configure(hardened=True, lists_by_mount=True)
    trial.start(*REFUSED)
    trial.start(*(ACCEPTED[:1] if trial.setup.reads_only_the_variable else ACCEPTED))
    if observer == "daemon":
        trial.seen_healthy()
    else:
        report = trial.first_seen_after_a_loss()
        assert HARDENING in str(trial.findings(report, "refused-gpus"))


@on(LEGACY)
@pytest.mark.parametrize("observer", ["daemon", "once"])
def test_what_no_cgroups_left_closed_stays_closed(trial, observer):
    trial.configure(no_cgroups=True)
    trial.start(CLOSED_VARIABLE, CLOSED_REQUEST, OPENED_BY_HAND)
    if observer == "daemon":
        trial.seen_healthy(then=lambda: trial.configure(no_cgroups=False))
    else:
        report = trial.first_seen_after_a_loss()
        for case in (CLOSED_VARIABLE, CLOSED_REQUEST):
            assert "no-cgroups" in report.codes(trial.subjects[case.name].container), case.name


@on(LEGACY)
def test_turning_no_cgroups_off_opens_nothing(trial):
    trial.configure(no_cgroups=True)
    trial.start(CLOSED_VARIABLE)
    # On v1 a device request is the one exception: it counts as evidence once the config has changed.
    if trial.rig.version == 2:
        trial.start(CLOSED_REQUEST)
    trial.configure(no_cgroups=False)
    trial.lose()

    report = repair_once(trial.rig, prevent=True)

    trial.check()
    if trial.rig.version == 1:
        assert (trial.state(report, CLOSED_VARIABLE.name), report.status) == ("unknown", 2)


@on(LEGACY)
def test_the_daemon_ignores_a_later_config(trial):
    trial.start(BY_VARIABLE, BY_REQUEST)
    trial.configure(hardened=True)
    trial.seen_healthy(then=lambda: trial.configure(hardened=True, no_cgroups=True))


@on(LEGACY)
@pytest.mark.parametrize("setting", ["hardened", "no_cgroups"])
def test_once_after_a_later_config_repairs_or_asks_the_operator(trial, setting):
    cases = [replace(case, doubtful=case.gets) for case in (BY_VARIABLE, BY_REQUEST)]
    trial.start(*cases)
    trial.configure(**{setting: True})

    report = trial.first_seen_after_a_loss()

    if trial.rig.version == 1:
        assert ({trial.state(report, case.name) for case in cases}, report.status) == ({"unknown"}, 2)
        assert trial.rig.reconciler.once("--all", "--trust-mounts").status == 0
        trial.check()


@on(CDI)
def test_under_cdi_no_config_puts_the_spec_in_doubt(trial):
    trial.configure(no_cgroups=True)
    trial.start(BY_VARIABLE)
    trial.configure(no_cgroups=True, hardened=True)
    assert trial.first_seen_after_a_loss().status == 0
