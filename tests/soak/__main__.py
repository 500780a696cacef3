"""The command line and the summary."""

import argparse
import math
import secrets
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.support import hierarchies

from .schedule import NODES, Soak


def parse():
    parser = argparse.ArgumentParser(prog="tests/soak/run", description="Runs the daemon on busy nodes.")
    add = parser.add_argument
    add("--minutes", type=float, default=60, help="how long to run (default: 60)")
    add("--seed", type=int, default=secrets.randbelow(10**6), help="for the random choices (default: any)")
    add("--node", choices=NODES, action="append", help="run only this node (default: all, side by side)")
    add("--logs", type=Path, metavar="FOLDER", help="for the logs and readings (default: a temporary one)")
    arguments = parser.parse_args()
    if not 0 <= arguments.minutes < math.inf:
        parser.error("--minutes must be 0 or more")
    arguments.node = list(dict.fromkeys(arguments.node or NODES))
    for name in arguments.node:
        if reason := hierarchies.lacking(NODES[name].version):
            parser.error(f"the node {name} {reason}. Choose the others with --node.")
    try:
        arguments.logs = arguments.logs or Path(tempfile.mkdtemp(prefix="soak-"))
        arguments.logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder for the logs: {error}")
    return arguments


def print_table(title, columns):
    """`columns` maps each node's name to its cells, by row."""
    print(f"\n{title:36}" + "".join(f"{name:>20}" for name in columns))
    for row in sorted({row for cells in columns.values() for row in cells}, key=str.lower):
        print(f"{row:36}" + "".join(f"{cells.get(row, '-'):>20}" for cells in columns.values()))


def print_summary(soaks):
    counts = {soak.name: {name: f"{count:,}" for name, count in soak.counts.items()} for soak in soaks}
    figures = {
        soak.name: {name: f"{first:,} -> {last:,}" for name, (first, last) in soak.figures.items()}
        for soak in soaks
    }
    print_table("Counts", counts)
    if any(figures.values()):
        print_table("First and last", figures)
    print()
    for soak in soaks:
        print(f"{soak.name}: " + (f"FAILED: {soak.failure}" if soak.failure else "passed"))


def run(soak):
    soak.run()
    if soak.failure:
        print(f"{soak.name} failed, and the other nodes go on: {soak.failure}", flush=True)


def main():
    arguments, started = parse(), time.monotonic()
    print(f"{arguments.minutes:g} minutes with seed {arguments.seed}. Logs: {arguments.logs}", flush=True)
    soaks = [Soak(name, 60 * arguments.minutes, arguments.seed, arguments.logs) for name in arguments.node]
    # A rig removes itself when this process ends, so an interrupt need not wait for the threads.
    threads = [threading.Thread(target=run, args=(soak,), daemon=True) for soak in soaks]
    for thread in threads:
        thread.start()
    try:
        for thread in threads:
            thread.join()
    except KeyboardInterrupt:
        return 130
    print_summary(soaks)
    print(f"It took {(time.monotonic() - started) / 60:.1f} minutes.")
    return 1 if any(soak.failure for soak in soaks) else 0


if __name__ == "__main__":
    sys.exit(main())
