"""The daemon's memory, descriptors and watches over 10,000 wipes and 10,000 starts and exits.

The node is that of fleet.py, with every source up. The harness follows progress through /metrics, so the
daemon is scraped throughout. Every reading counts the daemon's child processes too.

A round of wipes sets a property on each of the 64 GPU scopes, and waits until the daemon has counted the
repairs. A round of starts adds 50 pods, half with a GPU, rewrites the checkpoint, waits until the daemon
lists them, and removes them. A real Docker container also comes and goes before each reading.

Readings are taken at rest, after each tenth of a phase. Flat means that from the first reading to the
last, anonymous memory grows by at most 1 MiB (about 100 bytes an event), and descriptors and watches not at
all. The first tenth is left to caches and the allocator. The daemon keeps a slice open once anyone has listed
it, so every cgroup is listed before each reading.

The kernel can reclaim file pages at any time, which lowers resident memory and would hide a leak. So growth
is judged on anonymous memory, and the limit on the highest resident memory so far.
"""

import math
import time

from tests.rig import wait_until

from ..bench import Bench
from ..figures import Figure
from ..fleet import WITH_GPUS, Fleet
from ..guest import GAP

READINGS = 10
BATCH = 50
LIMIT, FLAT = 80, 1


def run(options):
    count, readings = options.pick((10_000, READINGS), (500, 2))
    with Bench(options) as bench:
        fleet = Fleet(bench)
        targets = fleet.targets()
        with bench.daemon() as daemon:
            bench.wait_for_sources()

            def read():
                bench.call("monitor.read_statistics", 1, 0)
                bench.wait_for_healthy(WITH_GPUS)
                time.sleep(0.3)  # for the last scrape's socket to close
                return bench.call("processes.holdings", daemon.pid)

            start = read()
            yield Figure("resident at the start", start["resident"], "MiB").at_most(LIMIT)
            yield Figure("descriptors at the start", start["descriptors"])
            yield Figure("inotify watches at the start", start["watches"])
            for name, size, one_round in (
                ("wipes", len(targets), lambda: _wipe(bench, targets)),
                ("starts and exits", BATCH, lambda: _churn(bench, fleet)),
            ):
                rounds, series = math.ceil(count / readings / size), []
                for _ in range(readings):
                    for _ in range(rounds):
                        one_round()
                    _churn_docker(bench)
                    series.append(read())
                yield from judge(f"{readings * rounds * size:,} {name}", series, start)


def _wipe(bench, targets):
    def repairs():
        return bench.metric("repairs_total", result="repaired")

    wanted = repairs() + len(targets)
    bench.call("wipes.set_property_on_each", targets)
    wait_until(lambda: repairs() >= wanted, lambda: f"{wanted} repairs; there are {repairs()}")
    time.sleep(GAP)


def _churn(bench, fleet):
    pods = fleet.add(BATCH, BATCH // 2)
    bench.wait_for_healthy(fleet.with_gpus)
    fleet.remove(pods)


def _churn_docker(bench):
    container = bench.gpu_container()
    bench.wait_for_healthy(WITH_GPUS + 1)
    container.remove()


def judge(phase, series, start):
    peak = Figure(f"{phase}: resident, highest so far", series[-1]["peak"], "MiB")
    yield peak.against(Figure("", start["resident"]), "the start").at_most(LIMIT)
    for key, unit, limit in (("anonymous", "MiB", FLAT), ("descriptors", "", 0), ("watches", "", 0)):
        samples = [reading[key] for reading in series]
        yield Figure(f"{phase}: {key}, growth", samples[-1] - samples[0], unit, samples=samples).at_most(
            limit
        )
