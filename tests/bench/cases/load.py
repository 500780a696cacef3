"""The outage's 99th percentile with the CPUs kept busy, under the shipped unit, against the quiet median.

The outage is measured as in the outage case, on v2, and the wipe is a real set-property. The prober keeps
one CPU busy and has it to itself, so the load cannot starve it. The daemon, systemd and all else share one
other CPU with two Docker containers that spin. So the daemon has no idle CPU to go to. Quiet turns, with
those containers paused, alternate with busy ones. Two rows check the method: how much of the time the
daemon's CPU was idle, and how much of it the prober did not run.

systemd starts the daemon from the shipped unit, unchanged, and its log goes to the journal. In force are
the sandbox, the watchdog and any scheduling policy. What sets its share of the CPU depends on the host,
and the line "CPU share under load" below the table says which applied:

    CPUWeight=   Only if the rig's v2 tree has the cpu controller. On a hybrid host it has not.
    autogroups   Without that controller the kernel may share the CPU equally between sessions. The unit
                 and each container are one session, so Nice= does nothing either. The case then stands in
                 for CPUWeight= by giving the daemon's session the nearest weight, as if it were the
                 containers' sibling, which it is under Docker. The target is held against that. The
                 figure "at equal weight" is without the stand-in.
    Nice=        With neither, it counts against every process.

Under a kubelet the pods are in another slice, so system.slice's weight decides. That is not measured.

The floor under the same load, at the unit's nice level, shows what the scheduler and systemd cost.
"""

import collections
import contextlib
import math
import re

from tests.rig.product import UNIT

from ..bench import Bench
from ..figures import Figure, median, p99

WORKLOADS = 2
ALLOWED = 5
DEFAULT_WEIGHT, WEIGHT_PER_NICE = 100, 1.25


def run(options):
    turns, each = options.pick((3, 200), (1, 100))
    outages, shares = collections.defaultdict(list), []
    with Bench(options, pinned=True) as bench:
        bench.configure()
        bench.rig.write(f"/etc/systemd/system/{UNIT.name}", UNIT.read_text())
        workloads = [bench.rig.docker.run().id for _ in range(WORKLOADS)]
        for id in workloads:
            bench.rig.docker("exec", "--detach", id, "sh", "-c", "while :; do :; done")
        bench.rig.docker("pause", *workloads)

        def measure(name, target):
            outages[name] += bench.call("outages.one_by_one", target, "set_property", each)[0]

        def measure_busy(name, target):
            bench.rig.docker("unpause", *workloads)
            bench.pin()
            before = bench.call("processes.clocks", bench.cpus[0], target["directory"])
            measure(name, target)
            after = bench.call("processes.clocks", bench.cpus[0], target["directory"])
            bench.rig.docker("pause", *workloads)
            shares.append([end - start for start, end in zip(before, after, strict=True)])

        for turn in range(turns):
            with bench.new_target() as target, _unit(bench) as pid:
                decider = bench.call("priority.decider", pid)
                if decider == "autogroups":
                    if not turn:
                        measure_busy("busy, at equal weight", target)
                    nice = _nice_for_weight()
                    bench.call("priority.weigh_session", pid, nice)
                    decider += f", with the daemon's at nice {nice} in place of CPUWeight="
                options.versions["CPU share under load"] = decider
                measure("quiet", target)
                measure_busy("busy", target)
        with bench.new_target() as target, bench.floor("inotify", target):
            measure_busy("busy, the floor", target)

    assert all(outages.values()), "the prober saw no outage"
    if unseen := each * (len(shares) + turns) - sum(map(len, outages.values())):
        yield Figure("wipes not seen", unseen)
    calm, busy = outages.pop("quiet"), outages.pop("busy")
    yield (quiet := median("quiet", calm))
    yield p99("quiet", calm).against(quiet, "the quiet median")
    yield median("busy", busy).against(quiet, "the quiet median")
    yield p99("busy", busy).at_most_times(ALLOWED, quiet, "the quiet median")
    for name, seen in outages.items():
        yield median(name, seen).against(quiet, "the quiet median")
        yield p99(name, seen).against(quiet, "the quiet median")
    wall, idle, probing = map(sum, zip(*shares, strict=True))
    yield Figure("check: the daemon's CPU was idle", 100 * idle / wall, "%").at_most(1)
    yield Figure("check: the prober did not run", 100 * (1 - probing / wall), "%").at_most(5)


@contextlib.contextmanager
def _unit(bench):
    """Gives the daemon's process id, once systemd has heard that it is ready."""

    def main_pid():
        return int(bench.rig.systemctl("show", "--value", "--property=MainPID", UNIT.name))

    bench.rig.systemctl("start", UNIT.name)
    bench.pin()
    yield (pid := main_pid())
    assert main_pid() == pid, "the daemon did not last"
    bench.rig.systemctl("stop", UNIT.name)


def _nice_for_weight():
    found = re.search(r"(?m)^CPUWeight=(\d+)", UNIT.read_text())
    weight = int(found[1]) if found else DEFAULT_WEIGHT
    return max(-20, min(19, -round(math.log(weight / DEFAULT_WEIGHT, WEIGHT_PER_NICE))))
