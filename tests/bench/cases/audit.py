"""`once --dry-run` on 250 containers, against the released version's.

The node is that of fleet.py, on v2. The figure is the wall time from exec to exit. The two versions
alternate, run by run, with compiled bytecode and warm caches. An untimed run of each first checks that it
lists every GPU container as ok.

The released version did not need aiodocker for an audit. Its import, as Python's own import profile gives it
for the same command, is shown apart.
"""

import json
import re

from ..bench import Bench
from ..figures import median
from ..fleet import CONTAINERS, Fleet

ONCE = ["once", "--dry-run"]


def run(options):
    with Bench(options) as bench:
        fleet = Fleet(bench)
        times = time_once(bench, fleet, options.pick(15, 5), ("released", "daemon"))
        imports = [_aiodocker_seconds(bench) for _ in range(5)]
    yield (released := median(f"{CONTAINERS} containers: released", times["released"], "s"))
    ours = median(f"{CONTAINERS} containers: once --dry-run", times["daemon"], "s")
    yield ours.against(released, "released")
    yield (library := median("aiodocker's import", imports, "s"))
    rest = median("once --dry-run without that", [each - library.value for each in times["daemon"]], "s")
    yield rest.at_most_times(1.1, released, "released")


def _aiodocker_seconds(bench):
    profile = bench.rig.run(
        "env", "PYTHONPROFILEIMPORTTIME=1", *bench.reconciler(), *ONCE, check=False
    ).stderr
    match = re.search(r"(\d+) \| +aiodocker$", profile, re.M)
    return int(match[1]) / 1e6 if match else 0


def time_once(bench, fleet, runs, versions=("daemon",)):
    """Maps each version to the seconds of its runs."""
    bench.configure()
    commands = {who: [*bench.reconciler(who), *ONCE] for who in versions}
    for who, command in commands.items():
        done = bench.rig.run(*command, "--output=json", check=False)
        assert done.stdout, f"{who}: no report:\n{done.stderr}"
        states = [container["state"] for container in json.loads(done.stdout)["containers"]]
        assert states == ["ok"] * fleet.with_gpus, f"{who}: {len(states)} listed, as {set(states)}"
    times = {who: [] for who in versions}
    for who in versions * runs:
        times[who].append(bench.call("processes.wall_seconds", commands[who]))
    if spy := bench.spy(f"once-{len(fleet.pods) + 1}"):
        bench.rig.run(*spy, "--", "reconciler", *ONCE, check=False)
    return times
