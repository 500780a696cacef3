"""The outage while a crowd of clients hits /metrics, against the outage with none.

The node is that of fleet.py, so a scrape has 64 containers to report. The outage is measured as in the
outage case, on the Docker container. The wipe is a real set-property, which hits that container alone.
Turns with and without the crowd (see guest/scrapers.py) alternate on one daemon. The clients share the
daemon's CPU, at the default nice level.
"""

import time

from ..bench import Bench
from ..figures import Figure, median, p99
from ..fleet import WITH_GPUS, Fleet

FAST, SLOW, LONGEST = 16, 100, 120


def run(options):
    turns, each = options.pick((2, 150), (1, 40))
    calm, crowded, answered, seconds = [], [], 0, 0.0
    with Bench(options, pinned=True) as bench:
        target = bench.target(Fleet(bench).docker_container)
        bench.pin()

        def measure():
            return bench.call("outages.one_by_one", target, "set_property", each)[0]

        with bench.daemon():
            bench.wait_for_healthy(WITH_GPUS)
            for _ in range(turns):
                calm += measure()
                started = time.monotonic()
                with bench.helper("scrapers", FAST, SLOW, LONGEST, nice=0) as crowd:
                    crowded += measure()
                seconds += time.monotonic() - started
                answered += int(crowd.log.split()[-1])

    for figure in (median, p99):
        yield (none := figure("no client", calm))
        yield figure(f"{FAST} fast and {SLOW} slow clients", crowded).against(none, "no client")
    yield Figure("scrapes answered meanwhile", answered / seconds, "a second")
    if unseen := 2 * turns * each - len(calm) - len(crowded):
        yield Figure("wipes not seen", unseen)
