"""Wipes a container at a chosen point of the daemon's other work. Outages are in milliseconds.

It runs on the daemon's CPU at real-time priority. Otherwise it would get its turn when the daemon rests,
which is just when the wipe must not come. It sleeps during an outage.
"""

import contextlib
import os
import random
import time

from . import GAP, disturbances, processes, programs
from .prober import Prober

PATIENCE = 120
# The daemon rests when it has used less than NOISE seconds of CPU in REST seconds.
REST, NOISE = 0.1, 0.0005
FIRST, LAST = 0.05, 0.85
# Steps of the golden ratio are evenly spread, however many are taken.
STEP = (5**0.5 - 1) / 2
SHORTEST_POLL, LONGEST_POLL = 0.0002, 0.005


def alone(target, code, pid, count):
    """The outage after each wipe, with the daemon at rest."""
    outages = []
    with _watching(target, pid) as prober:
        for _ in range(count):
            time.sleep(random.uniform(0, GAP / 10))
            with programs.loaded(code) as program:
                outages += _wipe(prober, target, program)
    return outages


def beside(target, code, pid, kind, arguments, least, seconds):
    """One wipe in each disturbance, for that long, and until there are `least` outages.

    Returns the outages, the daemon's CPU time for each disturbance in milliseconds, and how many
    disturbances gave no outage. The first disturbance has no wipe, and only shows how much work one is.
    """
    outages, costs, misses = [], [], 0
    deadline = time.monotonic() + seconds
    with _watching(target, pid) as prober:
        while len(outages) < least or time.monotonic() < deadline:
            assert misses <= 10 + 3 * len(outages), f"{misses} wipes missed the daemon's work or the prober"
            with programs.loaded(code) as program:
                before, seen = processes.cpu_seconds(pid), []
                with getattr(disturbances, kind)(pid, *arguments) as is_over:
                    progress = _Progress(pid, is_over)
                    if costs:
                        work = min(costs[-3:])
                        share = FIRST + (LAST - FIRST) * ((0.5 + (len(costs) - 1) * STEP) % 1)
                        if progress.reaches(before + share * work, work / 50):
                            seen = _wipe(prober, target, program)
                        outages += seen
                        misses += not seen
                    progress.finish()
                    costs.append(processes.cpu_seconds(pid) - before)
            _Progress(pid).finish()
    return outages, [1000 * cost for cost in costs], misses


@contextlib.contextmanager
def _watching(target, pid):
    with Prober(target) as prober:
        prober.wait_for_peace(GAP)
        _Progress(pid).finish()
        prober.take()
        os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(50))
        try:
            yield prober
        finally:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _wipe(prober, target, program):
    """A list of its outage, which is empty if the prober saw none."""
    programs.swap(target["directory"], program)
    time.sleep(GAP)
    prober.wait_for_peace(GAP)
    seen = prober.take()
    return [sum(end - start for start, end in seen) / 1e6] if seen else []


class _Progress:
    """Follows one disturbance by the daemon's CPU clock, until it is over and the daemon rests."""

    def __init__(self, pid, is_over=lambda: True):
        self._pid, self._is_over = pid, is_over
        self._deadline = time.monotonic() + PATIENCE
        self._since, self._spent = time.monotonic(), processes.cpu_seconds(pid)
        self._has_ended = False

    def reaches(self, mark, poll):
        """Waits until the daemon is at work with its clock past the mark. False if it ends before that."""
        while not self._has_ended:
            time.sleep(min(max(poll, SHORTEST_POLL), LONGEST_POLL))
            if self._look() >= mark and processes.is_working(self._pid):
                return True
        return False

    def finish(self):
        while not self._has_ended:
            time.sleep(REST / 5)
            self._look()

    def _look(self):
        now, spent = time.monotonic(), processes.cpu_seconds(self._pid)
        if now > self._deadline:
            raise TimeoutError(f"the disturbance had not ended after {PATIENCE} s")
        if spent - self._spent > NOISE:
            self._since, self._spent = now, spent
        elif now - self._since > REST:
            # Asking may wake the daemon, as reading its answer does.
            self._has_ended = self._is_over() and not processes.is_working(self._pid)
            self._since, self._spent = now, spent
        return spent
