"""The daemon's CPU use and memory with 250 containers and nothing to repair.

The node is that of fleet.py, with every source up and the default sweep interval. The figure is the
growth of the daemon's CPU clock over 300 s, which holds one whole cycle of five sweeps. Nothing scrapes.
Resident memory is read at the end. Both count the daemon's child processes. A quick run ends before the
first sweep, so it shows only what the daemon spends between sweeps.

Then, for 30 s, a monitor lists every cgroup and reads its statistics each 10 s.
"""

import time

from ..bench import Bench
from ..figures import Figure
from ..fleet import WITH_GPUS, Fleet

MONITOR_PERIOD = 10


def run(options):
    seconds, rounds = options.pick((300, 3), (30, 1))
    with Bench(options) as bench:
        Fleet(bench)
        with bench.daemon() as daemon:
            bench.wait_for_healthy(WITH_GPUS)
            bench.wait_for_sources()
            time.sleep(2)  # keeps the window's edges clear of the sweeps

            def share(wait):
                started, before = time.monotonic(), bench.call("processes.cpu_seconds", daemon.pid)
                result = wait()
                used = bench.call("processes.cpu_seconds", daemon.pid) - before
                return 100 * used / (time.monotonic() - started), result

            alone, _ = share(lambda: time.sleep(seconds))
            idle = Figure(f"CPU over {seconds} s", alone, "% of a core")
            yield idle.at_most(0.1)
            held = bench.call("processes.holdings", daemon.pid)
            yield Figure(f"resident, in {held['processes']} process(es)", held["resident"], "MiB").at_most(80)
            watched, files = share(lambda: bench.call("monitor.read_statistics", rounds, MONITOR_PERIOD))
            name = f"CPU over {rounds * MONITOR_PERIOD} s, {files:,} files read each {MONITOR_PERIOD} s"
            yield Figure(name, watched, idle.unit).against(idle, "idle").at_most(0.5)
