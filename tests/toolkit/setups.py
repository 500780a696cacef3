"""The toolkits and modes that the tests run on."""

from typing import NamedTuple

import pytest


class Setup(NamedTuple):
    toolkit: str | None
    mode: str
    uses_cdi: bool = False

    @property
    def reads_only_the_variable(self):
        """Under CDI, 1.17 ignores Swarm's variable and plain lists by volume mount."""
        return self.toolkit == "1.17" and self.uses_cdi

    @property
    def mofed_takes_the_gpus(self):
        """In legacy mode, 1.20 sets the variable to `void` as it adds InfiniBand, so no GPU arrives."""
        return self.toolkit == "1.20" and not self.uses_cdi


STANDIN = [Setup(None, "auto")]
# Legacy is the default mode of 1.17. The default of 1.20 makes a CDI spec for each container.
REAL_LEGACY = [Setup("1.17", "auto"), Setup("1.20", "legacy")]
CDI = [Setup("1.17", "cdi", True), Setup("1.20", "cdi", True), Setup("1.20", "auto", True)]
LEGACY = STANDIN + REAL_LEGACY


def on(setups):
    """Runs a test on each of these."""
    return pytest.mark.parametrize(
        "setup",
        [
            pytest.param(setup, id=f"{setup.toolkit}-{setup.mode}", marks=pytest.mark.toolkit)
            if setup.toolkit
            else pytest.param(setup, id="standin")
            for setup in setups
        ],
    )
