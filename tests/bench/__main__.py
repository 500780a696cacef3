"""The command line."""

import argparse
import json
import os
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path

from . import machine
from .bench import Options
from .cases import (
    audit,
    events,
    history,
    idle,
    load,
    memory,
    names,
    neighbours,
    observer,
    oldkernel,
    outage,
    reload,
    scale,
    scrapers,
)
from .figures import table

CASES = {
    case.__name__.rpartition(".")[2]: case
    for case in (
        *(outage, neighbours, load, audit, names, idle, oldkernel, observer),
        *(scale, reload, memory, scrapers, history, events),
    )
}
# The memory case is long and has no target of speed, so it runs only by name.
USUAL = [name for name in CASES if name != "memory"]


def parse():
    parser = argparse.ArgumentParser(
        prog="tests/bench/run",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="\n".join(f"{name:12}{case.__doc__.splitlines()[0]}" for name, case in CASES.items()),
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="default: all but memory")
    add("--quick", action="store_true", help="few rounds: for trying a change, not for quoting")
    add("--packaged", action="store_true", help="run the built bundle, with its own Python")
    add("--released", action="store_true", help="run the last release in place of the checkout's code")
    add("--json", type=Path, metavar="FILE", help="also write the figures and their samples here")
    add("--profile", type=Path, metavar="FOLDER", help="write py-spy's stacks here; it slows the daemon")
    add("--wipe", choices=outage.WIPES, action="append", help="limit the outage case to this kind")
    add("--beside", choices=neighbours.DISTURBANCES, action="append", help="limit neighbours to this one")
    add("--cgroup", type=int, choices=(1, 2), action="append", help="limit the scale case to this version")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("the prober needs a CPU of its own, so two are needed")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"{arguments.json.parent} is not a folder")
    return arguments


def main():
    arguments = parse()
    about = machine.describe()
    figures, seconds, broken = {}, {}, []
    limits = arguments.wipe, arguments.beside, arguments.cgroup
    for name in arguments.cases or USUAL:
        print(f"{name}...", file=sys.stderr)
        options = Options(
            name,
            arguments.quick,
            arguments.packaged,
            arguments.profile,
            *limits,
            versions=about,
            released=arguments.released,
        )
        started, figures[name] = time.monotonic(), []
        try:
            for figure in CASES[name].run(options):
                figures[name].append(figure)
        except Exception:
            traceback.print_exc()
            broken.append(name)
        seconds[name] = round(time.monotonic() - started)

    about["took"] = ", ".join(f"{name} {count} s" for name, count in seconds.items())
    if arguments.quick or arguments.profile:
        about["not for quoting"] = "profiled" if arguments.profile else "a quick run"
    if arguments.packaged:
        about["the daemon"] = "the built bundle, with its own Python"
    if arguments.released:
        about["the daemon"] = "the last release"
    if broken:
        about["did not finish"] = ", ".join(broken)
    print(table(figures), "", *(f"{key}: {value}" for key, value in about.items()), sep="\n")
    if arguments.json:
        cases = {name: [asdict(figure) for figure in each] for name, each in figures.items()}
        arguments.json.write_text(json.dumps({"about": about, "cases": cases}) + "\n")
    return 2 if broken else int(any(figure.met is False for each in figures.values() for figure in each))


if __name__ == "__main__":
    sys.exit(main())
