"""The outage after one wipe, as the container sees it, beside three other repairers.

A prober spins inside a real Docker container's cgroup on a CPU of its own, trying the container's four
devices. Everything else shares one other CPU. An outage lasts from the first denial until all four are
allowed again. Each wipe comes at least 40 ms after the last repair. The wipes are:

    reload   cgroup v2: systemd's real daemon-reload, called over D-Bus
    replay   cgroup v1: systemd's writes, replayed
    update   cgroup v1: a real `docker update` under runc 1.0.0-rc93

The repairers, each with a new container:

    the floor     guest/floor.py on inotify, at the daemon's nice level. It takes turns with the daemon,
                  so that a change in the machine's speed hits both. It does not let runc finish, so
                  updates fail beside it; they are counted.
    the daemon    with its default settings, but for prevention
    polling       the floor's repair once a second, with the wipes spread over that second
    a restart     a Docker health check each second with no retry, then `docker restart` with no grace
                  period, until that returns. Docker's defaults (30 s, 3 tries, 10 s) are far slower.

A wipe that the prober did not see gives no sample. More than a few mean that the machine was not quiet.
"""

import contextlib
from typing import NamedTuple

from ..bench import Bench
from ..figures import Figure, median, p99


class Wipe(NamedTuple):
    title: str
    version: int
    function: str  # in guest/wipes.py
    count: int


WIPES = {
    "reload": Wipe("v2 daemon-reload", 2, "daemon_reload", 300),
    "replay": Wipe("v1 systemd's writes", 1, "replay_systemd", 300),
    "update": Wipe("v1 docker update", 1, "docker_update", 200),
}
TURNS = 2
PERIOD = 1
HEALTH_CHECK = (
    "--health-cmd=! cat /dev/nvidiactl 2>&1 | grep -q 'not permitted'",
    f"--health-interval={PERIOD}s",
    "--health-retries=1",
)


def run(options):
    for name in options.wipes or WIPES:
        wipe = WIPES[name]
        with Bench(
            options, wipe.version, runc="rc93" if wipe.version == 1 else "1.1.5", pinned=True
        ) as bench:
            yield from _compare(bench, options, name, wipe)


def _compare(bench, options, name, wipe):
    turns, each = options.pick((TURNS, wipe.count // TURNS), (1, 30))
    repairers = {
        "floor": lambda target: _floor(bench, "inotify", target),
        "daemon": lambda _: bench.daemon(name),
    }
    outages, failures = {who: [] for who in repairers}, dict.fromkeys(repairers, 0)
    for who in [*repairers] * turns:
        with _container(bench) as target, repairers[who](target):
            seen, failed = bench.call("outages.one_by_one", target, wipe.function, each)
        outages[who] += seen
        failures[who] += failed

    title, wipes = wipe.title, turns * each
    assert all(outages.values()), f"{title}: the prober saw no outage"
    floor, ours = (median(f"{title}: {who}", outages[who]) for who in repairers)
    yield floor
    yield p99(f"{title}: floor", outages["floor"]).against(floor, "its median")
    yield ours.at_most_times(3, floor, "the floor", plus=2 if wipe.version == 1 else 0)
    yield p99(f"{title}: daemon", outages["daemon"]).at_most_times(5, ours, "its median")
    if name == "update":
        yield Figure(f"{title}: floor, failed updates of {wipes}", failures["floor"])
        yield Figure(f"{title}: daemon, failed updates of {wipes}", failures["daemon"]).at_most(0)
    for who, seen in outages.items():
        if len(seen) < wipes:
            yield Figure(f"{title}: {who}, wipes not seen", wipes - len(seen))

    with _container(bench) as target, _floor(bench, PERIOD, target):
        seen, _ = bench.call("outages.one_by_one", target, wipe.function, options.pick(7, 3), PERIOD)
    yield median(f"{title}: 1 s polling", seen).against(ours, "the daemon")
    with _container(bench, *HEALTH_CHECK) as target:
        seen = bench.call("outages.with_restart", target, wipe.function, options.pick(3, 1), PERIOD)
    yield median(f"{title}: health check, restart", seen).against(ours, "the daemon")


@contextlib.contextmanager
def _container(bench, *options):
    container = bench.gpu_container(*options)
    bench.pin()
    yield bench.target(container)
    container.remove()


def _floor(bench, mode, target):
    return bench.helper("floor", mode, target["directory"], *target["devices"])
