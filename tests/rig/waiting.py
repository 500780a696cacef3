"""The name under which most tests import the shared wait."""

from tests.support.waiting import PATIENCE, wait_until

__all__ = ["PATIENCE", "wait_until"]
