"""The check for crashes sees each way in which the product reports one, or no other test would."""

import pytest

from tests.patches import faults
from tests.support.crashes import assert_no_crash
from tests.workbench.bench import Bench

pytestmark = [pytest.mark.kernel, pytest.mark.cgroup_v2]

READ = "reconciler.cgroup.filter.DeviceFilter.read"


def fails(words):
    return pytest.raises(AssertionError, match=f"the reconciler crashed:\n.*{words}")


def crashes(daemon):
    try:
        assert_no_crash(daemon.log)
    except AssertionError:
        return True
    return False


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("reconciler.config.load", "unexpected ZeroDivisionError"),
        (READ, "check failed with"),
        ("reconciler.prevention.preventer.Preventer._protect_one", "assessing the risk failed with"),
        ("reconciler.config.a_name_that_is_gone", "Traceback"),
    ],
)
def test_in_a_command(v2, target, words):
    v2.healthy(0)
    with fails(words):
        v2.cli("once", "-ojson", patch=faults.bug_in(target))


def test_in_a_command_that_runs_in_the_tests_process(v2, monkeypatch):
    v2.healthy(0)
    monkeypatch.setattr(READ, lambda *_: 1 / 0)
    with fails("check failed with"):
        v2.once()
    v2.expected_crash = "ZeroDivisionError"


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (READ, "check failed with"),
        ("reconciler.daemon.driver.DriverFollower.poll", "will be restarted"),
        ("reconciler.daemon.scheduler.Scheduler._rescan", "cannot process a change"),
        ("reconciler.output.metrics.prepare_page", "cannot answer a request"),
        ("reconciler.triggers.cgroups.CgroupListener._on_readable", "Exception in callback"),
    ],
)
def test_in_the_daemons_log_when_its_test_ends(target, words):
    with fails(words), Bench(2) as bench:
        daemon = bench.daemon(patch=faults.bug_in(target))
        bench.healthy(0)
        daemon.request("/metrics")
        daemon.wait_until(lambda: crashes(daemon), lambda: f"a crash in this log:\n{daemon.log}")


def test_in_the_daemons_metrics(v2):
    v2.healthy(0)
    daemon = v2.daemon(patch=faults.bug_in(READ))
    with fails("check_failures_total"):
        daemon.metric("gpus")
    v2.expected_crash = "ZeroDivisionError"


def test_an_expected_crash_excuses_no_other():
    expected = "error: unexpected ZeroDivisionError: a bug\n"
    assert_no_crash(expected, expected="a bug")
    with fails("KeyError"):
        assert_no_crash(f"{expected}error: unexpected KeyError: 1\n", expected="a bug")
