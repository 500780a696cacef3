"""One real daemon-reload that hits 64 GPU containers among 250.

First the single median is taken as in the outage case, with one container on the node. Then the node is
filled (see fleet.py) and each GPU container gets a prober. The probers share a CPU of their own, so they
rest 1 ms between tries and may wait their turn: the resolution is a few milliseconds, and shorter outages
can go unseen. systemd and the daemon share one other CPU.

systemd's last write is taken to be the start of the last outage. It may write to containers without a GPU
after that, so this is the stricter reading. The target is held against the worst reload.
"""

from ..bench import Bench
from ..figures import Figure, median
from ..fleet import WITH_GPUS, Fleet


def run(options):
    with Bench(options, pinned=True) as bench:
        container = bench.gpu_container()
        bench.pin()
        with bench.daemon("single"):
            target = bench.target(container)
            seen, _ = bench.call("outages.one_by_one", target, "daemon_reload", options.pick(100, 20))
        yield (single := median("one container alone", seen))

        fleet = Fleet(bench, container)
        bench.pin()
        with bench.daemon("fleet"):
            bench.wait_for_healthy(WITH_GPUS)
            before = bench.metric("repairs_total", result="repaired")
            reloads = bench.call("outages.all_at_once", fleet.targets(), options.pick(11, 3))
            repairs = bench.metric("repairs_total", result="repaired") - before

    assert repairs >= WITH_GPUS * len(reloads), f"{len(reloads)} reloads led to only {repairs} repairs"
    times = [tuple(zip(*outages, strict=True)) for outages in reloads]
    tails = [max(ends) - max(starts) for starts, ends in times]
    each = [end - start for outages in reloads for start, end in outages]
    name = "last write to last restored"
    yield median(name, tails).against(single, "one alone")
    yield Figure(f"{name}, worst", max(tails), "ms").at_most_times(WITH_GPUS, single, "one alone")
    yield median("first write to last write", [max(starts) - min(starts) for starts, _ in times])
    yield median("a container's outage", each).against(single, "one alone")
    yield Figure("a container's outage, worst", max(each), "ms").against(single, "one alone")
    if (unseen := WITH_GPUS * len(reloads) - len(each)) > 0:
        yield Figure("outages that fell between two tries", unseen)
