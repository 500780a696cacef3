import pytest

from tests.rig.fixtures import *  # noqa: F403

pytest.register_assert_rewrite("tests.e2e.steps")


@pytest.fixture(params=["rig", "rig_rc93"], ids=["v2", "v1"])
def any_rig(request):
    """Each cgroup version, with a runc under which a routine operation takes the GPUs."""
    return request.getfixturevalue(request.param)
