"""The whole stack in a QEMU guest. Start it with tests/qemu/run."""

import pytest

pytest.register_assert_rewrite("tests.qemu.checks", "tests.qemu.container", "tests.qemu.product")
