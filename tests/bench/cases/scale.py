"""What 2,500 containers cost against 250, on v2 and on v1.

The node is that of fleet.py, then grown tenfold, GPU containers included. On v1 it has no systemd. At each
size:

    once      wall time of `reconciler once --dry-run`, as in the audit case.
    start-up  the daemon's CPU time until /readyz answers.
    sweep     the daemon's CPU time for a sweep: the mean of one cycle of five, at a 2 s interval.

The first two include Python's start, which flatters the ratio. The sweep has no such fixed part.
"""

from ..bench import Bench
from ..figures import Figure, median
from ..fleet import CONTAINERS, Fleet
from .audit import time_once

SCALE, ALLOWED = 10, 12
CYCLE = 5


def run(options):
    for version in options.cgroups or (2, 1):
        with Bench(options, version) as bench:
            fleet = Fleet(bench)
            yield from (small := _costs(bench, fleet, options.pick(5, 3)))
            fleet.grow(SCALE)
            for large, base in zip(_costs(bench, fleet, options.pick(3, 1)), small, strict=True):
                yield large.at_most_times(ALLOWED, base, f"{CONTAINERS}")


def _costs(bench, fleet, runs):
    count, version = len(fleet.pods) + 1, bench.rig.version
    times = time_once(bench, fleet, runs)["daemon"]
    with bench.daemon(f"sweep-v{version}-{count}", sweep_interval=2) as daemon:
        start = bench.call("processes.cpu_seconds", daemon.pid)
        sweeps = [1000 * seconds for seconds in bench.call("processes.bursts", daemon.pid, CYCLE)]
    name = f"v{version}, {count:,} containers"
    return [
        median(f"{name}: once --dry-run", times, "s"),
        Figure(f"{name}: the daemon's start-up", start, "s of CPU"),
        Figure(f"{name}: a sweep", sum(sweeps) / CYCLE, "ms of CPU", samples=sweeps),
    ]
