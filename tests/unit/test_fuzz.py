"""A short, seeded run of tests/fuzz."""

import pytest

from tests.fuzz.runner import PARSERS, Campaign
from tests.workbench import size

SEED = 1
# Each of these inputs is run a few hundred times.
COSTLY = ("program", "copy")


@pytest.mark.parametrize("parser", PARSERS)
def test_a_parser_keeps_its_properties_on_valid_and_mutated_input(parser):
    campaign = Campaign(parser, SEED)
    for _ in range(size(200 if parser in COSTLY else 800, 5000)):
        campaign.step()
    assert not campaign.failures, "\n".join(campaign.failures.values())
    # Inputs that were all accepted, or all refused, would show little.
    assert 0 < campaign.refused < campaign.inputs
