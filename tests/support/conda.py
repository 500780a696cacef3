"""Programs from conda-forge, fetched on first use, checked against the lock and cached."""

import pytest

from builder import conda
from builder.project import BUILD, native
from tests.support.images import cached


def programs(group):
    """The directory that has the programs of a group in packaging/locks/conda.json."""
    hashes = conda.locked(group, native()).values()
    if not hashes:
        pytest.skip(f"the lock has no {group} programs for {native().name}")
    return cached(group, hashes, lambda prefix: conda.install(group, native(), prefix), BUILD) / "bin"
