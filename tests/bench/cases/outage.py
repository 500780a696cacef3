"""The outage after one wipe, as the container sees it, beside four other repairers.

A prober spins inside a real Docker container's cgroup on a CPU of its own, trying the container's four
devices. Everything else shares one other CPU. An outage lasts from the first denial until all four are
allowed again. Each wipe comes at least 40 ms after the last repair. The wipes are:

    reload   cgroup v2: systemd's real daemon-reload, called over D-Bus
    replay   cgroup v1: systemd's writes, replayed, under runc 1.1.5, which does not read the list back
    update   cgroup v1: a real `docker update` under runc 1.0.0-rc93, which does

After the reloads, crun's update is replayed on v2. It attaches a program without raising an event.

The repairers, each with a new container:

    the floor     guest/floor.py on inotify, at the daemon's nice level. It takes turns with the daemon,
                  so that a change in the machine's speed hits both. It does not let runc finish, so
                  updates fail beside it; they are counted.
    the daemon    with its default settings, but for prevention
    released      the last release's daemon, with the same settings. It takes turns too.
    polling       the floor's repair once a second, with the wipes spread over that second
    a restart     a Docker health check each second with no retry, then `docker restart` with no grace
                  period, until that returns. Docker's defaults (30 s, 3 tries, 10 s) are far slower.

The last two are timed on v2 only, since their period decides their outage whatever the wipe.

A wipe that the prober did not see gives no sample. More than a few mean that the machine was not quiet.
"""

import time
from typing import NamedTuple

from ..bench import Bench
from ..figures import Figure, median, p99


class Wipe(NamedTuple):
    title: str
    version: int
    runc: str
    function: str  # in guest/wipes.py
    count: int


WIPES = {
    "reload": Wipe("v2 daemon-reload", 2, "1.1.5", "daemon_reload", 180),
    "replay": Wipe("v1 systemd's writes", 1, "1.1.5", "replay_systemd", 300),
    "update": Wipe("v1 docker update", 1, "rc93", "docker_update", 120),
}
TURNS = 3
PERIOD = 1
SHORT_SWEEP = 5
HEALTH_CHECK = (
    "--health-cmd=! cat /dev/nvidiactl 2>&1 | grep -q 'not permitted'",
    f"--health-interval={PERIOD}s",
    "--health-retries=1",
)


def run(options):
    for name in options.wipes or WIPES:
        wipe = WIPES[name]
        with Bench(options, wipe.version, runc=wipe.runc, pinned=True) as bench:
            yield from _compare(bench, options, name, wipe)


def _compare(bench, options, name, wipe):
    turns, each = options.pick((TURNS, wipe.count // TURNS), (1, 30))
    repairers = {
        "floor": lambda target: bench.floor("inotify", target),
        "daemon": lambda _: bench.daemon(name),
        "released": lambda _: bench.daemon(who="released"),
    }
    outages, failures = {who: [] for who in repairers}, dict.fromkeys(repairers, 0)
    for who in [*repairers] * turns:
        with bench.new_target() as target, repairers[who](target):
            seen, failed = bench.call("outages.one_by_one", target, wipe.function, each)
        outages[who] += seen
        failures[who] += failed

    title, wipes = wipe.title, turns * each
    assert all(outages.values()), f"{title}: the prober saw no outage"
    floor, ours, released = (median(f"{title}: {who}", outages[who]) for who in repairers)
    yield floor
    yield p99(f"{title}: floor", outages["floor"]).against(floor, "its median")
    yield released.against(floor, "the floor")
    if name == "replay":
        yield ours.against(floor, "the floor")
    else:
        factor, plus = (1.5, 0) if name == "reload" else (3, 2)
        yield ours.at_most_times(factor, floor, "the floor", plus)
    yield ours.at_most_times(1.1 if wipe.version == 2 else 1, released, "released")
    yield p99(f"{title}: daemon", outages["daemon"]).at_most_times(5, ours, "its median")
    if name == "update":
        for who in ("floor", "released"):
            yield Figure(f"{title}: {who}, failed updates of {wipes}", failures[who])
        yield Figure(f"{title}: daemon, failed updates of {wipes}", failures["daemon"]).at_most(0)
    for who, seen in outages.items():
        if len(seen) < wipes:
            yield Figure(f"{title}: {who}, wipes not seen", wipes - len(seen))
    if wipe.version == 2:
        yield from _after_crun(bench, options, ours)
        yield from _slow_repairers(bench, options, wipe, ours)


def _after_crun(bench, options, after_reload):
    without_gpu = bench.rig.docker.run()
    runtimes_program = bench.call("programs.read", without_gpu.directory)[0]
    without_gpu.remove()
    counts = {"released": options.pick(1, 0), "daemon": options.pick(180, 30)}
    for who, count in counts.items():
        with bench.new_target() as target:
            # crun cannot run in the rig, so a container of runc's is given crun's state file.
            state = f"/run/docker/runtime-runc/moby/{target['id']}"
            bench.rig.run("mv", f"{state}/state.json", f"{state}/status")
            with bench.daemon(who=who, sweep_interval=SHORT_SWEEP if who == "released" else 60):
                time.sleep(2)  # the looks that follow a start have ended by then
                target["runtimes_program"] = runtimes_program
                seen, _ = bench.call("outages.one_by_one", target, "crun_update", count)
            bench.rig.run("mv", f"{state}/status", f"{state}/state.json")
        if who == "daemon":
            yield median("v2 crun's update: daemon", seen).at_most_times(1.5, after_reload, "after a reload")
        elif seen:
            yield median(f"v2 crun's update: released, with a sweep each {SHORT_SWEEP} s", seen)


def _slow_repairers(bench, options, wipe, ours):
    with bench.new_target() as target, bench.floor(PERIOD, target):
        seen, _ = bench.call("outages.one_by_one", target, wipe.function, options.pick(7, 3), PERIOD)
    yield median(f"{wipe.title}: 1 s polling", seen).against(ours, "the daemon")
    with bench.new_target(*HEALTH_CHECK) as target:
        seen = bench.call("outages.with_restart", target, wipe.function, options.pick(3, 1), PERIOD)
    yield median(f"{wipe.title}: health check, restart", seen).against(ours, "the daemon")
