"""Whatever one container holds, and whatever checking it raises, the trouble stays with that container."""

import json
import subprocess

import pytest

from tests.patches import faults
from tests.support.report import Report
from tests.support.waiting import PATIENCE, wait_until
from tests.trouble.checks import see_clean_exit, see_it_work
from tests.trouble.launch import launched
from tests.workbench.files import with_companions

pytestmark = pytest.mark.kernel

UNKNOWN, CHECK_FAILED = 'containers{state="unknown"}', 'findings{code="check-failed"}'
FAILURES = "check_failures_total"


def once(bench, patch=()):
    command = bench.command("once", "--output", "json", patch=patch)
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    return Report.printed_by(done, bench.expected_crash)


def with_a_nul_in_its_subgroup(bench):
    """The annotation counts only when the first process is in a child cgroup, as under crun."""
    container = bench.gpu_container(1, annotations={"run.oci.systemd.subgroup": "a\0b"})
    (container.child("container").path / "cgroup.procs").write_text(str(container.process.pid))
    return container


def test_a_nul_in_a_subgroup_makes_only_that_container_unknown_in_once(v2):
    odd, neighbour = with_a_nul_in_its_subgroup(v2), v2.gpu_container(0)
    report = once(v2)
    assert (report.status, report.state(odd), report.state(neighbour)) == (2, "unknown", "repaired")
    assert (odd.allowed(), neighbour.allowed()) == (set(), with_companions(0))


def test_a_nul_in_a_subgroup_makes_only_that_container_unknown_in_the_daemon(v2):
    odd, neighbour = with_a_nul_in_its_subgroup(v2), v2.gpu_container(0)
    with launched(v2) as daemon:
        daemon.ready().wait_for(UNKNOWN, 1)
        see_it_work(daemon, neighbour)
        assert odd.allowed() == set()


@pytest.mark.parametrize(
    "value", [json.dumps([{"a": []}] * 57_000), "," * 1_100_000], ids=["brackets", "commas"]
)
def test_json_inside_a_variable_does_not_count_against_the_specs_limits(v2, value):
    # The backslashes and quotes must not pass for the end of the string.
    variables = ["BEFORE=\\", f'SETTINGS=\\"{value}']
    given = v2.by_hook(0)
    with_gpu = v2.container(**given | {"env": [*given["env"], *variables]})
    without = v2.container(env=variables)
    report = v2.once()
    assert (report.status, report.state(with_gpu), report.state(without)) == (0, "repaired", None)
    assert with_gpu.allowed() == with_companions(0)


def test_an_unexpected_exception_makes_only_that_container_unknown_in_once(v2):
    flag, v2.expected_crash = v2.root / "bug", "a bug"
    unlucky, neighbour = v2.gpu_container(1), v2.gpu_container(0)
    flag.touch()
    report = once(v2, faults.bug_in_reading(unlucky.name, flag))
    assert (report.status, report.state(unlucky), report.state(neighbour)) == (2, "unknown", "repaired")
    assert "check-failed" in report.messages(unlucky)
    assert (unlucky.allowed(), neighbour.allowed()) == (set(), with_companions(0))


@pytest.mark.parametrize("when", ["at first sight", "after a wipe"])
def test_an_unexpected_exception_is_counted_and_retried_until_it_ends(bench, when):
    flag, bench.expected_crash = bench.root / "bug", "a bug"
    unlucky, neighbour = bench.gpu_container(1), bench.gpu_container(0)
    if when == "at first sight":
        flag.touch()
    with launched(bench, patch=faults.bug_in_reading(unlucky.name, flag)) as daemon:
        daemon.ready()
        if when == "after a wipe":
            unlucky.wait_for(with_companions(1))
            assert daemon.metric(FAILURES) == 0
            flag.touch()
            unlucky.wipe()
        daemon.wait_for(CHECK_FAILED, 1)
        assert (daemon.metric(UNKNOWN), unlucky.allowed()) == (1, set())

        # No event and no sweep comes, so only a retry can fail again.
        failures = daemon.metric(FAILURES)
        wait_until(lambda: daemon.metric(FAILURES) > failures, "a retry")
        see_it_work(daemon, neighbour)
        # Retries without a back-off would have run into the thousands.
        assert 2 <= daemon.metric(FAILURES) < 50

        flag.unlink()
        unlucky.wait_for(with_companions(1))
        daemon.wait_for(CHECK_FAILED, 0)
        assert daemon.metric(UNKNOWN) == 0
        see_clean_exit(daemon)
