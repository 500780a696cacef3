"""The daemon's idle CPU use where closing an O_PATH descriptor raises an inotify event.

Kernels from before mid-2024 do that. Here it is emulated, by having the daemon open each cgroup's directory
for reading. The node is that of fleet.py. Each figure is the growth of the daemon's CPU clock over the 60 s
after a reload, which hold one sweep.
"""

import time

from tests.patches import kernels

from ..bench import Bench
from ..figures import Figure
from ..fleet import WITH_GPUS, Fleet


def run(options):
    seconds = options.pick(60, 10)
    with Bench(options) as bench:
        Fleet(bench)
        for who in ("released", "daemon"):
            new, old = (_idle(bench, who, patch, seconds) for patch in ((), kernels.events_for_o_path()))
            yield (new := Figure(f"{who}, this kernel", new, "% of a core"))
            old = Figure(f"{who}, an old kernel", old, new.unit)
            yield (
                old.at_most_times(1.2, new, "this kernel")
                if who == "daemon"
                else old.against(new, "this kernel")
            )


def _idle(bench, who, patch, seconds):
    with bench.daemon(who=who, patch=patch) as daemon:
        bench.rig.systemctl("daemon-reload")
        time.sleep(5)
        bench.wait_for_healthy(WITH_GPUS)
        started, before = time.monotonic(), bench.call("processes.cpu_seconds", daemon.pid)
        time.sleep(seconds)
        return 100 * (bench.call("processes.cpu_seconds", daemon.pid) - before) / (time.monotonic() - started)
