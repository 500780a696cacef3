import contextlib

import pytest

from tests.rig.fixtures import *  # noqa: F403

pytest.register_assert_rewrite("tests.nvidia.workload")

from . import installed  # noqa: E402
from .workload import DRIVER, HARNESS, RUNTIME, Workload, build_harness  # noqa: E402

MISSING = pytest.mark.skip(
    reason=f"needs NVIDIA's libraries: set {installed.VARIABLE} to a folder with an installed copy"
)
DRIVERS = [pytest.param(each, id=each.version, marks=pytest.mark.nvidia) for each in installed.drivers()]


@pytest.fixture(params=DRIVERS or [pytest.param(None, id="none", marks=[pytest.mark.nvidia, MISSING])])
def driver(request):
    return request.param


@pytest.fixture(scope="session")
def harness(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness")
    folder.chmod(0o755)  # For a container that is not root.
    build_harness(folder)
    return folder


@pytest.fixture
def rig(boot, driver, harness):
    return boot(2, share={harness: HARNESS, driver.folder: DRIVER, driver.runtime.parent: RUNTIME})


@pytest.fixture
def start(rig, driver):
    """start(...) takes Workload's options, and returns one whose processes end with the test."""
    with contextlib.ExitStack() as stack:

        def start(*options, **settings):
            return stack.enter_context(contextlib.closing(Workload(rig, driver, *options, **settings)))

        yield start
