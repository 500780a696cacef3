"""Faults that can be switched on and off under a running daemon, for the tests on the workbench.

`sources.py` has one class for each source. It uses the switch in `switch.py`, and the stand-ins for Docker
and systemd in `peers.py`. `checks.py` has what must hold during any fault, and `launch.py` starts a daemon
whose log cannot be relied on.
"""

import pytest

pytest.register_assert_rewrite("tests.trouble.checks", "tests.trouble.sources")
