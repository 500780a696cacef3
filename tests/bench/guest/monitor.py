"""Reads every cgroup's statistics, as cAdvisor does."""

import os
import time

STATISTICS = (".stat", ".pressure", ".current", ".events", ".max", ".procs")


def read_statistics(rounds, period):
    """Returns how many files a round reads."""
    started = time.monotonic()
    for number in range(1, rounds + 1):
        files = 0
        for directory, _, names in os.walk("/sys/fs/cgroup"):
            for name in names:
                if name.endswith(STATISTICS):
                    with open(f"{directory}/{name}", "rb") as file:
                        file.read()
                    files += 1
        time.sleep(max(started + number * period - time.monotonic(), 0))
    return files
