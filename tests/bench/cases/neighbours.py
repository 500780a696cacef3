"""A small container's outage while the daemon is busy with something else, against its outage alone.

The outage is measured as in the outage case, on v2. The disturbances are:

    protect  A Docker container with MIG monitor on four GPUs starts, and the daemon sees and protects it.
             The hook gives it a program of about 7,193 instructions. Prevention is on.
    repair   Such a container is wiped by a real set-property, and the daemon repairs it.
    sighup   The daemon reloads a config with 4,096 new excludes, half of them globs, on the node of fleet.py.
    scrape   One client asks for /metrics on that node, grown to 2,500 containers, of which 640 have GPUs.
             Growing it takes minutes, so a quick run adds only those with GPUs, which give the same page.

The wipe is a runtime's rewrite of the program, replayed (guest/programs.py). It works with prevention on,
and does not queue behind systemd.

Each disturbance is repeated, with one wipe in each: with more, a long stall would give one sample and the
calm around it many. The wipe comes when the daemon, children included, has spent between 5% and 85% of the
CPU time that the last disturbances took, and only while one of its threads is runnable (guest/ambush.py).
So samples are spread evenly over the daemon's work, however long that is. A stall in which it sleeps, or
one that is a small part of the work, may be missed or show only in the worst outage. Repeats go on for a
fixed time, so a faster daemon gives more samples.

The outage alone is taken on the same daemon and node, before the first disturbance. Periodic sweeps are
off. On the full node the released daemon follows with three samples, except in a quick run.
"""

from tests.rig import INSTANCES, devices_of
from tests.rig.engines import IMAGE, SLEEP
from tests.rig.product import CONFIG
from tests.rig.standins.driver import GPUS, MIG_MONITOR

from ..bench import Bench
from ..figures import Figure, median, worst
from ..fleet import WITH_GPUS, Fleet

DISTURBANCES = {
    "protect": "a large container is protected",
    "repair": "a large container is repaired",
    "sighup": "a SIGHUP with 4,096 excludes",
    "scrape": "a scrape",
}
LARGE = ("--runtime=nvidia", "--cap-add=SYS_ADMIN", "--env=NVIDIA_MIG_MONITOR_DEVICES=all")
INSTRUCTIONS = 7193
SCALE, ALLOWED = 10, 3


def run(options):
    wanted = set(options.disturbances or DISTURBANCES)
    if wanted & {"protect", "repair"}:
        with Bench(options, pinned=True, mig=True) as bench:
            yield from _beside_a_large_container(bench, options, wanted)
    if wanted & {"sighup", "scrape"}:
        with Bench(options, pinned=True) as bench:
            yield from _on_a_full_node(bench, options, wanted)


def _beside_a_large_container(bench, options, wanted):
    code = _plain_program(bench)
    large = bench.rig.docker.run(*LARGE, "--env=NVIDIA_VISIBLE_DEVICES=0,1,2,3")
    size = max(map(len, bench.call("programs.read", large.directory))) // 16
    assert abs(size - INSTRUCTIONS) < 100, f"the large program has {size} instructions"
    yield Figure("the large container's program", size, "instructions")
    if "repair" in wanted:
        with bench.new_target() as target:
            yield from _compare(bench, options, target, code, "repair", [large.directory])
        given = devices_of(*GPUS) | {MIG_MONITOR} | INSTANCES[0].capabilities
        assert large.allowed(given) == given, "the large container was not repaired"
    large.remove()
    if "protect" in wanted:
        with bench.new_target() as target:
            yield from _compare(bench, options, target, code, "protect", [LARGE, [IMAGE, *SLEEP]])


def _on_a_full_node(bench, options, wanted):
    code = _plain_program(bench)
    bench.unpin()
    fleet = Fleet(bench)
    target = bench.target(fleet.docker_container)
    if "sighup" in wanted:
        yield from _compare(bench, options, target, code, "sighup", [CONFIG])
    if "scrape" in wanted:
        bench.unpin()
        if options.quick:
            fleet.add((SCALE - 1) * WITH_GPUS, (SCALE - 1) * WITH_GPUS)
        else:
            fleet.grow(SCALE)
        yield Figure("the scraped node", len(fleet.pods) + 1, "containers")
        yield from _compare(bench, options, target, code, "scrape", [])


def _plain_program(bench):
    """runc's program for a container that the hook has not touched."""
    container = bench.rig.docker.run()
    code = bench.call("programs.read", container.directory)[-1]
    container.remove()
    return code


def _compare(bench, options, target, code, kind, arguments):
    # Wipes alone, the fewest beside, and the seconds for which more are taken.
    plans = {"daemon": options.pick((100, 9, 20), (30, 3, 5))}
    if not options.quick and kind in ("sighup", "scrape"):
        plans["released"] = 30, 3, 0
    bench.pin()
    for who, (count, least, seconds) in plans.items():
        with bench.daemon(kind, who, prevent=kind == "protect", sweep_interval=3600) as daemon:
            calm = bench.call("ambush.alone", target, code, daemon.pid, count)
            seen, costs, misses = bench.call(
                "ambush.beside", target, code, daemon.pid, kind, arguments, least, seconds
            )
            if kind == "sighup":
                reloads = bench.metric("config_reloads_total", result="applied")
                assert reloads == len(costs), f"{len(costs)} SIGHUPs led to {reloads} reloads"
            if kind == "repair":
                repairs = bench.metric("repairs_total", result="repaired")
                wipes = count + len(seen) + len(costs)
                assert repairs >= wipes, f"{wipes} wipes led to only {repairs} repairs"

        assert calm, "the prober saw no outage"
        name = f"{DISTURBANCES[kind]}: {who}"
        alone, beside = median(f"{name} alone", calm), median(name, seen)
        yield alone
        if who == "released":
            yield beside.against(alone, "alone")
            continue
        yield beside.at_most_times(ALLOWED, alone, "alone")
        yield worst(name, seen).against(alone, "alone")
        yield median(f"{name}'s work", costs, "ms of CPU")
        if misses:
            yield Figure(f"{name}, repeats with no sample", misses)
