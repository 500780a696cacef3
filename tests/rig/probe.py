#!/usr/bin/python3 -IS
"""Asks the kernel about devices from inside a cgroup. It runs in the rig.

    probe.py CGROUP_DIRECTORY PID

It stays in the cgroup until PID exits: joining for each question would raise inotify events, and wake
a daemon that had missed the real one. Requests and answers are one line each, and each device
needs a node in NODES:

    check MAJOR:MINOR...    those that can be opened for reading and writing
    watch MAJOR:MINOR...    "watching"; it loops until the next line, then answers "ROUNDS ALLOWED DENIED"
"""

import os
import select
import sys

NODES = "/run/rig/nodes"


def can_open(number):
    path = f"{NODES}/{number}"
    os.stat(path)  # A missing node must not pass for a denial.
    return os.access(path, os.R_OK | os.W_OK)


def watch(numbers, ends):
    print("watching", flush=True)
    rounds = allowed = 0
    while not (ready := select.select(ends, [], [], 0)[0]):
        for _ in range(20):
            allowed += sum(os.access(f"{NODES}/{number}", os.R_OK | os.W_OK) for number in numbers)
            rounds += 1
    # Taken before the answer: read later, it could bring the next request into a buffer that select misses.
    if sys.stdin in ready:
        sys.stdin.readline()
    return rounds, allowed, rounds * len(numbers) - allowed


def main(cgroup, pid):
    container = os.pidfd_open(int(pid))
    with open(f"{cgroup}/cgroup.procs", "w") as procs:
        procs.write("0")
    ends = [sys.stdin, container]
    while container not in select.select(ends, [], [])[0] and (line := sys.stdin.readline()):
        verb, *numbers = line.split()
        allowed = [number for number in numbers if can_open(number)]
        if verb == "check":
            print(*allowed, flush=True)
        else:
            print(*watch(numbers, ends), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
