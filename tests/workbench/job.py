"""A job in a container. It joins the cgroup that it is given, and then answers one line for each request.

open NODE...        "allowed" or "refused" for each
fork COUNT [NODE]   the PIDs of that many workers, once each has tried the node
storm NODE          forks workers that try the node and exit, until the next request
spin NODE           tries the node until the next request
hold COUNT          keeps that many descriptors
hold-gpu            keeps one of /dev/nvidia0, which is a plain file since there is no driver
thread NAME         starts a thread with that name
stubborn            ignores SIGTERM
become UID
"""

import ctypes
import errno
import os
import select
import signal
import sys
import threading

CLONE_NEWNS, PRIVATE_TREE, PR_SET_PDEATHSIG, PR_SET_NAME = 0x20000, 0x44000, 1, 15

libc = ctypes.CDLL(None)


def try_open(*nodes):
    verdicts = []
    for node in nodes:
        try:
            os.open(node, os.O_RDWR)
        except OSError as error:
            verdicts.append({errno.EPERM: "refused", errno.ENXIO: "allowed"}[error.errno])
    return " ".join(verdicts)


def fork(count, *nodes):
    done, pids = os.pipe(), []
    for _ in range(int(count)):
        if not (pid := os.fork()):
            libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            try_open(*nodes)
            os.write(done[1], b".")
            signal.pause()
        os.read(done[0], 1)
        pids.append(pid)
    return " ".join(map(str, pids))


def until_next_request(work):
    print("begun", flush=True)
    rounds = 0
    while not select.select([sys.stdin], [], [], 0)[0]:
        work()
        rounds += 1
    sys.stdin.readline()
    return rounds


def storm(node):
    def work():
        if not (pid := os.fork()):
            try_open(node)
            os._exit(0)
        os.waitpid(pid, 0)

    return until_next_request(work)


def hold_gpu():
    assert libc.unshare(CLONE_NEWNS) == libc.mount(b"none", b"/", None, PRIVATE_TREE, None) == 0
    assert libc.mount(b"tmpfs", b"/dev", b"tmpfs", 0, None) == 0
    os.open("/dev/nvidia0", os.O_CREAT | os.O_RDWR)


def thread(name):
    named = threading.Event()

    def run():
        libc.prctl(PR_SET_NAME, name.encode())
        named.set()
        threading.Event().wait()

    threading.Thread(target=run, daemon=True).start()
    named.wait()


ACTIONS = {
    "open": try_open,
    "fork": fork,
    "storm": storm,
    "spin": lambda node: until_next_request(lambda: try_open(node)),
    "hold": lambda count: len([os.dup(2) for _ in range(int(count))]),
    "hold-gpu": hold_gpu,
    "thread": thread,
    "stubborn": lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN),
    "become": lambda uid: os.setuid(int(uid)),
}

if __name__ == "__main__":
    for cgroup in sys.argv[1:]:
        with open(f"{cgroup}/cgroup.procs", "w") as procs:
            procs.write("0")
    print("ready", flush=True)
    while line := sys.stdin.readline():
        verb, *arguments = line.split()
        print(ACTIONS[verb](*arguments), flush=True)
