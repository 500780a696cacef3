"""`once --dry-run` on 2,500 containers whose ids are names, against as many with hex ids.

`ctr run` accepts any id, so only the bundle says where such a container runs. The node is that of fleet.py on
v1, ten times over. It is built once for each kind of id, and the figure is the wall time from exec to exit.
"""

from ..bench import Bench
from ..figures import median
from ..fleet import Fleet
from .audit import time_once

VERSIONS = ("released", "daemon")


def run(options):
    factor, runs = options.pick((10, 7), (2, 3))
    figures = {}
    for ids in ("hex ids", "names"):
        with Bench(options, 1) as bench:
            fleet = Fleet(bench, task_ids=ids)
            fleet.grow(factor)
            times = time_once(bench, fleet, runs, VERSIONS)
        for who in VERSIONS:
            figures[who, ids] = median(f"{len(fleet.pods) + 1:,} with {ids}: {who}", times[who], "s")
    yield figures["released", "hex ids"]
    yield figures["released", "names"].against(figures["released", "hex ids"], "hex ids")
    yield figures["daemon", "hex ids"].at_most_times(1.1, figures["released", "hex ids"], "released")
    yield figures["daemon", "names"].at_most_times(1.2, figures["daemon", "hex ids"], "hex ids")
