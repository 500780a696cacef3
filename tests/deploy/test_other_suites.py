"""The suites that CI does not run still start."""

import sys

import pytest

from tests.deploy.support import run
from tests.support.images import CHECKOUT

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("suite", ["qemu", "fresh"])
def test_a_suite_that_runs_by_name_has_its_imports_and_fixtures(suite):
    listed = run(sys.executable, "-m", "pytest", "--setup-plan", CHECKOUT / "tests" / suite)
    assert "::test_" in listed


def test_the_benchmarks_list_their_cases():
    assert "outage" in run(CHECKOUT / "tests/bench/run", "--help")
