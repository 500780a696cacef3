"""The tests' end of the line to guest/probe.py."""

import contextlib
import os
import select
import subprocess
from dataclasses import dataclass

from .container import Container
from .guest.probe import KINDS, node_name
from .waiting import PATIENCE


class Nodes:
    """A folder of device nodes, made from outside because a probe may not be allowed to."""

    def __init__(self, folder):
        self._folder, self._made = folder, set()

    def make(self, kind, major, minor):
        if (name := node_name(kind, major, minor)) not in self._made:
            os.mknod(self._folder / name, KINDS[kind] | 0o600, os.makedev(int(major), int(minor)))
            self._made.add(name)


@dataclass
class Tally:
    rounds: int = 0
    allowed: int = 0
    denied: int = 0

    def __getitem__(self, name):
        return getattr(self, name)


def _to_open(numbers):
    return [("c", *number.split(":"), "rw") for number in numbers]


class Probed(Container):
    """A cgroup with a probe in it, which is `process`."""

    process = None

    def start_probe(self, command, nodes):
        self._nodes = nodes
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._answer() == "ready"

    def verdicts(self, questions):
        """For (kind, major, minor, access) tuples."""
        return dict(zip(questions, (digit == "1" for digit in self.ask("check", questions)), strict=True))

    def allowed(self, numbers=None):
        numbers = list(self.NUMBERS if numbers is None else numbers)
        digits = self.ask("check", _to_open(numbers))
        return {number for number, digit in zip(numbers, digits, strict=True) if digit == "1"}

    @contextlib.contextmanager
    def watching(self, numbers):
        """Tries the devices in a tight loop. The tally is filled in when the block ends."""
        tally, questions = Tally(), _to_open(numbers)
        assert self.ask("watch", questions) == "watching"
        try:
            yield tally
        finally:
            tally.rounds, tally.allowed = map(int, self.ask("stop").split())
            tally.denied = tally.rounds * len(questions) - tally.allowed

    def ask(self, verb, questions=()):
        words = [":".join(map(str, question)) for question in questions]
        self._send(" ".join([verb, *words]), questions)
        return self._answer()

    def _send(self, line, questions):
        for question in questions:
            self._nodes.make(*question[:3])
        print(line, file=self.process.stdin, flush=True)

    def _answer(self):
        # A test of many containers has descriptors too high for select().
        output = select.poll()
        output.register(self.process.stdout, select.POLLIN)
        assert output.poll(1000 * PATIENCE), "the probe does not answer"
        answer = self.process.stdout.readline()
        assert answer, "the probe is gone, and probably its container"
        return answer.strip()
