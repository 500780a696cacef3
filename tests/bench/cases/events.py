"""The outage and the memory with Kubernetes Events on, against those with Events off.

The node is that of fleet.py, with a real etcd and API server on the daemon's CPU. The outage is measured as
in the outage case. The wipe is a real set-property on one pod. Turns alternate on one daemon: Events off, on,
and on with the API server stopped by SIGSTOP. Each turn has another pod, so that no rate limit keeps the
daemon from writing.

Memory is read twice, each time after ten wipes of each of the 63 GPU pods: before Events are first on, and
after the turns, once all that the limits allow has been written. The child that writes them is gone by then,
so its peak is read apart.
"""

import itertools
import signal
import tempfile
import time
from pathlib import Path

from tests.cluster.beside import EVENTS_ON, cluster_beside
from tests.rig import wait_until

from ..bench import Bench
from ..figures import Figure, median, p99
from ..fleet import WITH_GPUS, Fleet
from ..guest import GAP
from .memory import LIMIT

OFF, ON, HUNG = "Events off", "Events on", "Events on, the API server hangs"
ROUNDS = 10
QUIET = 4  # seconds without a write, which is longer than the pause between batches


def run(options):
    turns, each = options.pick((3, 100), (1, 30))
    outages = {mode: [] for mode in (OFF, ON, HUNG)}
    with (
        Bench(options, pinned=True) as bench,
        tempfile.TemporaryDirectory() as directory,
        cluster_beside(bench.rig, Path(directory)) as cluster,
    ):
        _, *pods = Fleet(bench).targets()
        bench.pin()
        with bench.daemon() as daemon:
            bench.wait_for_healthy(WITH_GPUS)
            bench.wait_for_sources()
            _wipe_all(bench, pods)
            off = Figure("resident, Events off", _resident(bench, daemon), "MiB")
            for mode, pod in zip([*outages] * turns, itertools.cycle(pods), strict=False):
                _reload(bench, daemon, events=mode != OFF)
                if mode == HUNG:
                    cluster.pause()
                outages[mode] += bench.call("outages.one_by_one", pod, "set_property", each)[0]
                cluster.resume()

            _wipe_all(bench, pods)
            child = bench.call("processes.peak_of_child", daemon.pid, "reconciler.kubernetes.child", QUIET)
            written = _wait_for_writes(bench)
            on = Figure("resident, Events on", _resident(bench, daemon), "MiB")

    for figure in (median, p99):
        yield (baseline := figure(OFF, outages[OFF]))
        yield from (figure(mode, outages[mode]).against(baseline, "off") for mode in (ON, HUNG))
    yield Figure("writes to the API server", written)
    yield off
    yield on.against(off, "off").at_most(LIMIT)
    yield Figure("peak of the child that writes a batch", child, "MiB")


def _wipe_all(bench, pods):
    for _ in range(ROUNDS):
        bench.call("wipes.set_property_on_each", pods)
        time.sleep(GAP)


def _reload(bench, daemon, *, events):
    reloads = bench.metric("config_reloads_total", result="applied")
    bench.rig.reconciler.configure(EVENTS_ON if events else "", prevent=False)
    daemon.send_signal(signal.SIGHUP)
    wait_until(lambda: bench.metric("config_reloads_total", result="applied") > reloads, "the reload")
    wait_until(lambda: bench.metric("source_up", source="kubernetes") == events, "the API server")
    time.sleep(1)  # for the sweep that a reload brings


def _wait_for_writes(bench):
    written = -1
    while written < (written := bench.metric("events_total", result="written")):
        time.sleep(QUIET)
    return written


def _resident(bench, daemon):
    time.sleep(0.3)  # for the last scrape's socket to close
    return bench.call("processes.holdings", daemon.pid)["resident"]
