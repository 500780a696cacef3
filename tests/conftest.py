"""Rules for the whole suite: who may run kernel tests, and what a skip means."""

import os

import pytest

pytest.register_assert_rewrite("tests.support")

IN_CI = os.environ.get("CI", "").lower() in ("1", "true")


def pytest_collection_modifyitems(items):
    if os.geteuid() != 0:
        for item in items:
            if item.get_closest_marker("kernel"):
                item.add_marker(pytest.mark.skip(reason="needs root: it makes real cgroups"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # CI has no copy of NVIDIA's software.
    required = item.get_closest_marker("kernel") and not item.get_closest_marker("toolkit")
    if IN_CI and report.skipped and required:
        report.outcome = "failed"
        report.longrepr = f"a kernel test may not be skipped in CI: {report.longrepr}"
    return report
