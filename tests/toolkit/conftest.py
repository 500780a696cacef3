import pytest

from tests.rig.fixtures import *  # noqa: F403
from tests.support.needs import on

pytest.register_assert_rewrite("tests.toolkit.trial")

from .trial import Trial  # noqa: E402


@pytest.fixture(params=[on(2), on(1)])
def trial(request, boot, setup):
    """A MIG node with the toolkit that the test's `setup` parameter names."""
    return Trial(boot(request.param, toolkit=setup.toolkit, mig=True, peripherals=True), setup)
