"""A container's process, which answers with the kernel's verdicts.

    prober.py NODES CGROUP... [-- HOW SOURCE TARGET ...]

It bind-mounts each SOURCE on TARGET in a /dev of its own, and joins the cgroups. HOW is "hook" for the
flags that NVIDIA's hook uses, or "plain" for a runtime's. As a line of input, "userns" moves it to a user
namespace of its own, "thread" ends its main thread, "unmount" takes its /dev away, and "chroot" gives it
a root with no mounts, after which it cannot probe.
Each line of input is a list of KIND:MAJOR:MINOR:ACCESS, answered with a 0 or 1 for each. A line that
starts with "watch" is asked over and over until the next line, and answered "ROUNDS ALLOWED".
"""

import ctypes
import os
import select
import stat
import sys
import threading

CLONE_NEWNS, CLONE_NEWUSER, BIND, PRIVATE_TREE, DETACH = 0x20000, 0x10000000, 0x1000, 0x44000, 2
AS_THE_HOOK = BIND | 0x20 | 0x1 | 0x2 | 0x8  # remounted ro,nosuid,noexec
SYS_EXIT = {"x86_64": 60, "aarch64": 93}[os.uname().machine]

libc = ctypes.CDLL(None, use_errno=True)


def check(result, what):
    if result:
        raise OSError(ctypes.get_errno(), what)


def mount(source, target, kind, flags):
    check(libc.mount(os.fsencode(source), os.fsencode(target), kind, flags, None), target)


def mount_all(words):
    check(libc.unshare(CLONE_NEWNS), "unshare")
    mount("none", "/", None, PRIVATE_TREE)
    mount("tmpfs", "/dev", b"tmpfs", 0)
    for how, source, target in zip(words[::3], words[1::3], words[2::3], strict=True):
        if source == "forged":
            source = "/dev/own" + target.removeprefix("/dev")
            os.makedirs(os.path.dirname(source), exist_ok=True)
            os.mknod(source, stat.S_IFCHR | 0o666, os.makedev(195, int(target[-1])))
        os.makedirs(target if os.path.isdir(source) else os.path.dirname(target), exist_ok=True)
        if not os.path.exists(target):
            open(target, "w").close()
        mount(source, target, None, BIND)
        if how == "hook" and not os.path.isdir(source):
            mount("none", target, None, AS_THE_HOOK)


def end_main_thread(nodes):
    threading.Thread(target=serve, args=(nodes,)).start()
    print("done", flush=True)
    libc.syscall(SYS_EXIT, 0)


ACTIONS = {
    "userns": lambda _: check(libc.unshare(CLONE_NEWUSER | CLONE_NEWNS), "unshare"),
    "thread": end_main_thread,
    "unmount": lambda _: check(libc.umount2(b"/dev", DETACH), "umount"),
    "chroot": os.chroot,
}


def verdict(nodes, question):
    kind, major, minor, access = question.split(":")
    if access == "m":
        path = f"{nodes}/made-{os.getpid()}"
        try:
            os.mknod(path, stat.S_IFCHR if kind == "c" else stat.S_IFBLK, os.makedev(int(major), int(minor)))
        except PermissionError:
            return False
        os.unlink(path)
        return True
    path = f"{nodes}/{kind}:{major}:{minor}"
    os.stat(path)  # a missing node must not pass for a denial
    return os.access(path, os.R_OK * ("r" in access) | os.W_OK * ("w" in access))


def main(nodes, *arguments):
    split = arguments.index("--") if "--" in arguments else len(arguments)
    if arguments[split + 1 :]:
        mount_all(arguments[split + 1 :])
    for cgroup in arguments[:split]:
        with open(f"{cgroup}/cgroup.procs", "w") as procs:
            procs.write("0")
    print("ready", flush=True)
    serve(nodes)


def serve(nodes):
    while words := sys.stdin.readline().split():
        if words[0] in ACTIONS:
            ACTIONS[words[0]](nodes)
            print("done", flush=True)
            continue
        if words[0] != "watch":
            print("".join(str(int(verdict(nodes, word))) for word in words), flush=True)
            continue
        print("watching", flush=True)
        rounds = allowed = 0
        while not select.select([sys.stdin], [], [], 0)[0]:
            allowed += sum(verdict(nodes, word) for word in words[1:] * 10)
            rounds += 10
        sys.stdin.readline()
        print(rounds, allowed, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
