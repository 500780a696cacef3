"""Rules for the whole suite: what a test needs of the host, and what a skip means."""

import os
from collections import Counter

import pytest

pytest.register_assert_rewrite("tests.support", "tests.e2e.steps")

from tests.support import hierarchies, needs  # noqa: E402

IN_CI = os.environ.get("CI", "").lower() in ("1", "true")


# First, so that -m selects by these marks too.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lacking = {version: hierarchies.lacking(version) for version in needs.MARKS}
    for item in items:
        versions = sorted(needs.versions(item))
        for version in versions:
            item.add_marker(needs.MARKS[version])
            item.add_marker("kernel")
        reasons = [lacking[version] for version in versions if lacking[version]]
        if item.get_closest_marker("kernel") and os.geteuid() != 0:
            reasons = ["needs root: it makes real cgroups"]
        if reasons:
            item.add_marker(pytest.mark.skip(reason=reasons[0]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # CI has no copy of NVIDIA's software.
    optional = item.get_closest_marker("toolkit") or item.get_closest_marker("nvidia")
    required = item.get_closest_marker("kernel") and not optional
    if IN_CI and report.skipped and required:
        report.outcome = "failed"
        report.longrepr = f"a kernel test may not be skipped in CI: {report.longrepr}"
    return report


def pytest_terminal_summary(terminalreporter):
    """One line for each reason. pytest's own list, -rs, has one for each place."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    if reasons:
        terminalreporter.section(f"{reasons.total()} skipped")
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:4} {reason}")
