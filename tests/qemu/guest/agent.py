"""Runs in the guest and answers the host's calls, one JSON line each way over virtio-serial."""

import contextlib
import json
import os
import socket
import stat
import subprocess
import time
import traceback
from pathlib import Path

from loopback import get
from syscalls import attached

watches: dict[int, socket.socket] = {}


def run(command, timeout):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout)
    return done.returncode, done.stdout, done.stderr


def read(path):
    return Path(path).read_text()


def write(path, text):
    # By rename, so that the kubelet never reads half a manifest.
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}")
    draft.write_text(text)
    draft.rename(target)


def now():
    return time.monotonic_ns()


def pids():
    return sorted(map(int, filter(str.isdigit, os.listdir("/proc"))), reverse=True)


def pin_everything(cpus):
    for pid in pids():
        # Some exit meanwhile, and per-CPU kernel threads cannot move.
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                os.sched_setaffinity(int(thread), cpus)


def find_probe(name):
    for pid in pids():
        with contextlib.suppress(OSError):
            if read(f"/proc/{pid}/cmdline") == f"/probe\0{name}\0":
                return pid if os.path.exists(f"/proc/{pid}/root/dev/probe.sock") else None
    return None


def send(pid, request):
    probe = socket.socket(socket.AF_UNIX)
    probe.settimeout(120)
    probe.connect(f"/proc/{pid}/root/dev/probe.sock")
    probe.sendall(request.encode())
    return probe


def ask(pid, request):
    with send(pid, request) as probe:
        return probe.makefile().read()


def try_number(pid, number):
    """The errno of an open of any MAJOR:MINOR, through a node that is there only for the attempt."""
    node = f"/proc/{pid}/root/dev/probed"
    os.mknod(node, stat.S_IFCHR | 0o600, os.makedev(*map(int, number.split(":"))))
    try:
        return int(ask(pid, "open /dev/probed"))
    finally:
        os.unlink(node)


def start_watch(pid, path):
    watches[pid] = send(pid, f"watch {path}")
    answer = watches[pid].makefile().readline()
    if answer != "watching\n":
        raise RuntimeError(answer)


def end_watch(pid):
    with watches.pop(pid) as probe:
        probe.shutdown(socket.SHUT_WR)
        opens, *outages = probe.makefile().read().splitlines()
    return int(opens), [list(map(int, outage.split())) for outage in outages]


CALLS = {
    call.__name__: call
    for call in (
        run,
        read,
        write,
        get,
        attached,
        os.listxattr,
        now,
        pin_everything,
        find_probe,
        ask,
        try_number,
        start_watch,
        end_watch,
    )
}


def main():
    [node] = Path("/dev").glob("vport*")
    port = os.open(node, os.O_RDWR)
    with open(port, closefd=False) as requests, open(port, "w") as answers:
        print("ready", file=answers, flush=True)
        for line in requests:
            name, *arguments = json.loads(line)
            try:
                answer = {"result": CALLS[name](*arguments)}
            except Exception:
                answer = {"error": traceback.format_exc()}
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
