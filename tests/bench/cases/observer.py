"""What the observer costs: an open of /dev/null, the idle daemon, and a tenant that is refused without end.

The node is that of fleet.py. One daemon has the observer turned off and on in turn, by SIGHUP. In each turn a
C loop in a GPU container opens and closes /dev/null; the figure is the median of the turns' means.

The idle figures are from turns of 10 s with a sweep every 2 s, so that each holds one whole cycle of five
sweeps. They compare only with each other.

Last, a shell in that container opens a GPU that it was never given for 10 s: first by itself, and then from
a new process each time.
"""

import signal
import subprocess
import time
from pathlib import Path

from tests.rig import GPUS, wait_until

from ..bench import GUEST, Bench
from ..figures import Figure, median
from ..fleet import WITH_GPUS, Fleet

OPENS = 20_000
SECONDS = 10


def run(options):
    turns, idle_turns = options.pick((200, 6), (20, 1))
    with Bench(options) as bench:
        rig, source = bench.rig, Path(__file__).parents[1] / "guest/opens.c"
        subprocess.run(["gcc", "-O2", "-static", "-o", rig.path(f"{GUEST}/opens"), source], check=True)
        Fleet(bench)
        container = bench.gpu_container()
        with bench.daemon() as daemon:
            bench.wait_for_healthy(WITH_GPUS + 1)

            def in_turns(count, measure, **settings):
                found = {False: [], True: []}
                for turn in range(count):
                    for is_on in (False, True) if turn % 2 else (True, False):
                        bench.configure(observer=is_on, **settings)
                        swept = bench.metric("last_sweep_timestamp_seconds")
                        daemon.send_signal(signal.SIGHUP)
                        wait_until(lambda on=is_on: bench.metric("observer_attached") == on, "the change")
                        wait_until(
                            lambda at=swept: bench.metric("last_sweep_timestamp_seconds") > at, "a sweep"
                        )
                        found[is_on].append(measure())
                return found

            def one_open():
                return float(rig.run(f"{GUEST}/opens", f"{container.directory}/cgroup.procs", OPENS).stdout)

            def share(wait=lambda: time.sleep(SECONDS)):
                started, before = time.monotonic(), bench.call("processes.cpu_seconds", daemon.pid)
                wait()
                used = bench.call("processes.cpu_seconds", daemon.pid) - before
                return 100 * used / (time.monotonic() - started)

            for name, unit, found in (
                ("an open of /dev/null", "ns", in_turns(turns, one_open)),
                ("idle CPU", "% of a core", in_turns(idle_turns, share, sweep_interval=2)),
            ):
                yield (without := median(f"{name}, without it", found[False], unit))
                yield median(f"{name}, with it", found[True], unit).at_most_times(1.05, without, "without")

            bench.configure()
            daemon.send_signal(signal.SIGHUP)
            wait_until(lambda: bench.metric("observer_attached"), "the observer")
            time.sleep(2)
            rig.make_probe_nodes([GPUS[1].number])
            attempt = f"true </run/rig/nodes/{GPUS[1].number}"
            for name, body in (("one process", attempt), ("new processes", f"({attempt})")):
                loop = f"echo 0 >{container.directory}/cgroup.procs; while :; do {body}; done 2>/dev/null"
                used = share(lambda loop=loop: rig.run("timeout", SECONDS, "bash", "-c", loop, check=False))
                yield Figure(f"CPU while a tenant is refused in {name}", used, "% of a core")
            for name in ("refusals_total", "refusals_dropped_total"):
                yield Figure(name, int(bench.metric(name)))
