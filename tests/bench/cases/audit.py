"""`once --dry-run` on 250 containers, and what 2,500 cost against 250.

The node is that of fleet.py, then grown tenfold, GPU containers included. At each size:

    once      wall time of `reconciler once --dry-run`, from exec to exit, with warm caches. An untimed
              run first checks that it lists every GPU container as ok.
    start-up  the daemon's CPU time until /readyz answers.
    sweep     the daemon's CPU time for a sweep: the mean of one cycle of five, at a 2 s interval.

The first two include Python's start, which flatters the ratio. The sweep has no such fixed part.
"""

from ..bench import Bench
from ..figures import Figure, median
from ..fleet import CONTAINERS, WITH_GPUS, Fleet

SCALE, ALLOWED = 10, 12
CYCLE = 5
ONCE = ["reconciler", "once", "--dry-run"]


def run(options):
    with Bench(options) as bench:
        fleet = Fleet(bench)
        once, *rest = small = _costs(bench, fleet, options.pick(7, 3))
        yield once.at_most(1)
        yield from rest
        fleet.add((SCALE - 1) * CONTAINERS, (SCALE - 1) * WITH_GPUS)
        for large, base in zip(_costs(bench, fleet, options.pick(3, 1)), small, strict=True):
            yield large.at_most_times(ALLOWED, base, f"{CONTAINERS}")


def _costs(bench, fleet, runs):
    count = len(fleet.pods) + 1
    bench.configure()
    report = bench.rig.reconciler.audit()
    states = [container["state"] for container in report.containers]
    assert states == ["ok"] * fleet.with_gpus, f"{len(states)} listed, as {set(states)}: {report.codes()}"
    times = [bench.call("processes.wall_seconds", ONCE) for _ in range(runs)]
    if spy := bench.spy(f"once-{count}"):
        bench.rig.run(*spy, "--", *ONCE, check=False)
    with bench.daemon(f"sweep-{count}", sweep_interval=2) as daemon:
        start = bench.call("processes.cpu_seconds", daemon.pid)
        sweeps = [1000 * seconds for seconds in bench.call("processes.bursts", daemon.pid, CYCLE)]
    return [
        median(f"{count:,} containers: once --dry-run", times, "s"),
        Figure(f"{count:,} containers: the daemon's start-up", start, "s of CPU"),
        Figure(f"{count:,} containers: a sweep", sum(sweeps) / CYCLE, "ms of CPU", samples=sweeps),
    ]
