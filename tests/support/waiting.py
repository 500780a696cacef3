"""Tests wait for conditions, never for a length of time."""

import os
import time

# Generous: it only decides how long a failure takes.
PATIENCE = int(os.environ.get("TEST_PATIENCE", "30"))


def wait_until(condition, what, timeout=PATIENCE, longest_pause=0.1):
    """Returns the first true result of `condition()`. `what` is text, or a function that returns it."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(pause)
        pause = min(pause * 2, longest_pause)
    return result
