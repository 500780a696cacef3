"""Which cgroup hierarchies a test needs, told from its fixtures and parameters."""

import pytest

MARKS = {1: "cgroup_v1", 2: "cgroup_v2"}
FIXTURES = {"v1": 1, "rig_v1": 1, "rig_rc93": 1, "v2": 2, "rig": 2}
VERSIONS = {1: 1, "v1": 1, 2: 2, "v2": 2}


def on(version, *values, id=None):
    """A parameter set that needs this version. With no values, the version is the parameter."""
    marks = getattr(pytest.mark, MARKS[version])
    return pytest.param(*(values or [version]), id=id or f"v{version}", marks=marks)


def versions(item):
    fixtures = getattr(item, "fixturenames", ())
    needed = {version for version, mark in MARKS.items() if item.get_closest_marker(mark)}
    # A parameter counts among the fixtures, and a unit test may well call one `v1`.
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    needed |= {FIXTURES[name] for name in fixtures if name in FIXTURES and name not in parameters}
    if item.get_closest_marker("kernel") or "boot" in fixtures:
        needed |= {version for value, version in VERSIONS.items() if parameters.get("version") == value}
    if "boot" in fixtures and not needed:
        return {2}  # This is boot()'s default.
    return needed
