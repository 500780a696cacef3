"""The JSON of `reconciler history`, as the tests read it."""

import json
from datetime import datetime

from .waiting import wait_until


def unix_time(rfc3339):
    return datetime.fromisoformat(rfc3339).timestamp()


def pids(processes):
    return {process["pid"] for process in processes}


def printed_by(done):
    """From a finished `history --output json`."""
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout)
    assert document["version"] == 1
    return document["incidents"]


class History:
    """`read` gives the incidents of the container that it is given the name of, or all."""

    def __init__(self, read):
        self._read = read

    def __call__(self, *name):
        return self._read(*name)

    def wait_for(self, *states, of=()):
        """Returns the incidents, once they are in just these states."""
        last = []

        def has_them():
            last[:] = self(*of)
            return [incident["state"] for incident in last] == list(states)

        wait_until(has_them, lambda: f"incidents that are {states}; there are {last}")
        return last
