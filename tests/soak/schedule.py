"""One node's soak: a stretch with kills, a stretch with one daemon, and readings throughout."""

import json
import threading
import time
import traceback
from datetime import UTC, datetime
from typing import NamedTuple

from tests.rig import Rig

from . import actions, readings
from .node import Node


class Setup(NamedTuple):
    version: int
    runc: str
    prevent: bool


NODES = {
    "v2-prevent": Setup(2, "1.1.5", prevent=True),
    "v2-repair": Setup(2, "1.1.5", prevent=False),
    "v1": Setup(1, "rc93", prevent=False),
}
MOST_READINGS = 12  # in each stretch

# Rigs share their compiled bytecode, so they boot one at a time.
_booting = threading.Lock()


class Soak:
    """After run(), `failure` is None or says what went wrong."""

    def __init__(self, name, seconds, seed, logs):
        self.name, self._seconds, self._seed, self._logs = name, seconds, seed, logs
        self.counts, self.figures, self.failure = {}, {}, None
        self._readings, self._deck = [], []

    def run(self):
        try:
            self._run()
        except Exception as error:
            self.failure = str(error) if isinstance(error, AssertionError) else repr(error)
            self._path("failure.txt").write_text(traceback.format_exc())

    def _path(self, name):
        return self._logs / f"{self.name}-{name}"

    def _run(self):
        version, runc, prevent = NODES[self.name]
        with _booting:
            rig = Rig(version, runc=runc)
        with rig, open(self._path("actions.log"), "w", buffering=1) as self._journal:
            node = self._node = Node(rig, prevent, f"{self._seed} {self.name}")
            self.counts = node.counts
            try:
                self._soak()
            finally:
                self._path("daemon.log").write_text("".join(node.service.all_logs()))
                engines = [each.log for each in rig.processes if each.name in ("dockerd", "containerd")]
                self._path("engines.log").write_text("".join(engines))

    def _soak(self):
        node, end = self._node, time.monotonic() + self._seconds
        node.populate()
        self._read()
        self._stretch(end - self._seconds * 2 / 3, with_kills=True)
        last_daemon = self._stretch(end, with_kills=False)
        # The first readings of the last daemon are left to its caches and the allocator.
        self.figures = readings.first_and_last(self._readings, last_daemon[len(last_daemon) // 4 :])

        node.service.stop()
        audit = node.rig.reconciler.audit()
        assert audit.status == 0, f"`once --dry-run` disagrees with the daemon: {audit}"
        node.counts["incidents in the history"] = len(node.rig.reconciler.history())
        assert node.counts[actions.LOSSES], "no trigger took a device away, so the soak showed nothing"
        readings.check_flat(self.figures)
        errors = node.service.errors
        assert not errors, f"the daemon logged {len(errors)} errors. The first was: {errors[0]}"

    def _stretch(self, end, *, with_kills):
        """Returns its readings. However little time there is, it begins by doing every action once."""
        self._deal(with_kills, weight=1)
        while self._deck:
            self._burst(with_kills)
        start = time.monotonic()
        count = max(1 if with_kills else 2, min(MOST_READINGS, int((end - start) / 30)))
        for number in range(1, count + 1):
            self._burst(with_kills)
            while time.monotonic() < start + (end - start) * number / count:
                self._burst(with_kills)
            self._read()
        return self._readings[-count:]

    def _deal(self, with_kills, weight):
        self._deck = actions.deck(self._node.rig.version, with_kills=with_kills, weight=weight)
        self._node.random.shuffle(self._deck)

    def _burst(self, with_kills):
        """A few actions that do not wait for the daemon, which may be dead or starting, and then a wait."""
        node = self._node
        if not self._deck:
            self._deal(with_kills, weight=2 if with_kills else 5)
        for _ in range(min(node.random.randint(1, 4), len(self._deck))):
            action = self._deck.pop()
            self._note(action.__name__)
            action(node)
            node.check_access()
            if node.random.random() < 0.5:
                node.service.start()
        self._note("settle")
        node.settle()

    def _read(self):
        self._note("reading")
        self._readings.append(readings.take(self._node))
        self._note(json.dumps(self._readings[-1]))

    def _note(self, text):
        print(datetime.now(UTC).isoformat(timespec="milliseconds"), text, file=self._journal)
