"""Asks the kernel about devices from inside a cgroup.

    probe.py NODES CGROUP_DIRECTORY PID

It stays in the cgroup until PID exits: joining for each question would raise inotify events, and wake
a daemon that had missed the real one. It says "ready", and then requests and answers are one line each.
A question is KIND:MAJOR:MINOR:ACCESS, and its device needs a node in NODES.

    check QUESTION...    a 0 or a 1 for each
    watch QUESTION...    "watching"; it asks them until the next line, then answers "ROUNDS ALLOWED"
"""

import functools
import os
import select
import stat
import sys

KINDS = {"c": stat.S_IFCHR, "b": stat.S_IFBLK}


def node_name(kind, major, minor):
    return f"{major}:{minor}" if kind == "c" else f"{kind}{major}:{minor}"


def can_make(path, kind, device):
    try:
        os.mknod(path, KINDS[kind], device)
    except PermissionError:
        return False
    os.unlink(path)
    return True


def attempt(nodes, question):
    """A function that gives the kernel's verdict. It does nothing else, so that a watch is fast."""
    kind, major, minor, access = question.split(":")
    if access == "m":
        device = os.makedev(int(major), int(minor))
        return functools.partial(can_make, f"{nodes}/made-{os.getpid()}", kind, device)
    path = f"{nodes}/{node_name(kind, major, minor)}"
    os.stat(path)  # A missing node must not pass for a denial.
    return functools.partial(os.access, path, os.R_OK * ("r" in access) | os.W_OK * ("w" in access))


def watch(attempts, ends):
    print("watching", flush=True)
    rounds, allowed, ready = 0, 0, []
    while not ready:
        allowed += sum(verdict() for verdict in attempts * 20)
        rounds += 20
        ready = select.select(ends, [], [], 0)[0]
    # Taken before the answer: read later, it could bring the next request into a buffer that select misses.
    if sys.stdin in ready:
        sys.stdin.readline()
    return rounds, allowed


def join(*cgroups):
    for cgroup in cgroups:
        with open(f"{cgroup}/cgroup.procs", "w") as procs:
            procs.write("0")
    print("ready", flush=True)


def serve(nodes, actions=(), until=()):
    """`actions` maps more requests to functions of `nodes`. A readable descriptor in `until` ends it."""
    ends = [sys.stdin, *until]
    while select.select(ends, [], [])[0] == [sys.stdin] and (line := sys.stdin.readline()):
        verb, *questions = line.split()
        attempts = [attempt(nodes, question) for question in questions]
        if verb in actions:
            actions[verb](nodes)
            print("done", flush=True)
        elif verb == "watch":
            print(*watch(attempts, ends), flush=True)
        elif verb == "check":
            print("".join(str(int(verdict())) for verdict in attempts), flush=True)
        else:
            sys.exit(f"no such request: {verb}")


def main(nodes, cgroup, pid):
    container = os.pidfd_open(int(pid))
    join(cgroup)
    serve(nodes, until=[container])


if __name__ == "__main__":
    main(*sys.argv[1:])
