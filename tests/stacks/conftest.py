import pytest

from tests.rig.fixtures import *  # noqa: F403

pytest.register_assert_rewrite("tests.stacks.checks")
