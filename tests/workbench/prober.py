"""A container's process, which answers with the kernel's verdicts.

    prober.py NODES CGROUP... [-- HOW SOURCE TARGET ...]

It bind-mounts each SOURCE on TARGET in a /dev of its own, and joins the cgroups. HOW is "hook" for the
flags that NVIDIA's hook uses, or "plain" for a runtime's. As a line of input, "userns" moves it to a user
namespace of its own, "thread" ends its main thread, "unmount" takes its /dev away, and "chroot" gives it
a root with no mounts, after which it cannot probe.
Every other line is a request to the shared probe.
"""

import ctypes
import os
import stat
import sys
import threading

# By path, since this runs isolated from the checkout.
sys.path.append(os.path.join(os.path.dirname(__file__), "../support/guest"))

import probe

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
    threading.Thread(target=probe.serve, args=(nodes, ACTIONS)).start()
    print("done", flush=True)
    libc.syscall(SYS_EXIT, 0)


ACTIONS = {
    "userns": lambda _: check(libc.unshare(CLONE_NEWUSER | CLONE_NEWNS), "unshare"),
    "thread": end_main_thread,
    "unmount": lambda _: check(libc.umount2(b"/dev", DETACH), "umount"),
    "chroot": os.chroot,
}


def main(nodes, *arguments):
    split = arguments.index("--") if "--" in arguments else len(arguments)
    if arguments[split + 1 :]:
        mount_all(arguments[split + 1 :])
    probe.join(*arguments[:split])
    probe.serve(nodes, ACTIONS)


if __name__ == "__main__":
    main(*sys.argv[1:])
