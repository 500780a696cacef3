"""Runs a test on the stand-ins, and also on NVIDIA's real toolkit where a copy is installed."""

import pytest


def on_toolkits(*versions):
    real = (pytest.param(version, marks=pytest.mark.toolkit) for version in versions)
    return pytest.mark.parametrize("toolkit", [pytest.param(None, id="standin"), *real])
