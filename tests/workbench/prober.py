"""A container's process, which answers with the kernel's verdicts.

    prober.py NODES CGROUP... [-- HOW SOURCE TARGET ...]

It bind-mounts each SOURCE on TARGET in a /dev of its own, and joins the cgroups. HOW is "hook" for the
flags that NVIDIA's hook uses, or "plain" for a runtime's. As a line of input, "userns" moves it to a user
namespace of its own, "thread" ends its main thread, "unmount" takes its /dev away, and "chroot" gives it
a root with no mounts, after which it cannot probe. "enter" gives it the root NODES/../image, with its /dev
and /proc. "become" gives it the credentials in NODES/../user: UID GID [GROUP...]. "drop" takes its
capabilities, "nodev" remounts /dev/nvidia0 so, and "hang" mounts a FUSE server that never answers on /hung
in that image. "open" and "opath" keep a descriptor of /dev/nvidia-caps-imex-channels/channel7. "rename"
gives it the name in NODES/../name. Every other line is a request to the shared probe.
"""

import ctypes
import os
import stat
import struct
import sys
import threading

# By path, since this runs isolated from the checkout.
sys.path.append(os.path.join(os.path.dirname(__file__), "../support/guest"))

import probe

CLONE_NEWNS, CLONE_NEWUSER, BIND, PRIVATE_TREE, DETACH = 0x20000, 0x10000000, 0x1000, 0x44000, 2
RECURSIVE, NODEV, CAPABILITY_VERSION = 0x4000, 0x4, 0x20080522
AS_THE_HOOK = BIND | 0x20 | 0x1 | 0x2 | 0x8  # remounted ro,nosuid,noexec
CHANNEL = "/dev/nvidia-caps-imex-channels/channel7"
SYS_EXIT = {"x86_64": 60, "aarch64": 93}[os.uname().machine]

libc = ctypes.CDLL(None, use_errno=True)


def check(result, what):
    if result:
        raise OSError(ctypes.get_errno(), what)


def mount(source, target, kind, flags, options=None):
    check(libc.mount(os.fsencode(source), os.fsencode(target), kind, flags, options), target)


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


def enter(nodes):
    image = os.path.normpath(f"{nodes}/../image")
    for folder in ("/dev", "/proc", nodes):
        os.makedirs(image + folder, exist_ok=True)
        mount(folder, image + folder, None, BIND | RECURSIVE)
    os.chroot(image)


def become(nodes):
    with open(f"{nodes}/../user") as file:
        uid, gid, *groups = map(int, file.read().split())
    os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)


def rename(nodes):
    with open(f"{nodes}/../name") as name, open("/proc/self/comm", "w") as comm:
        comm.write(name.read())


def drop_capabilities(_):
    check(libc.capset((ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()), "capset")


def hang(nodes):
    """It takes each request, after which not even SIGKILL ends the caller's wait."""
    fuse, place = os.open("/dev/fuse", os.O_RDWR), f"{nodes}/../image/hung"
    os.makedirs(place)
    mount("hung", place, b"fuse", 0, b"fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other" % fuse)
    unique = os.read(fuse, 1 << 20)[8:16]
    os.write(fuse, struct.pack("=Ii8sII56x", 80, 0, unique, 7, 31))  # the answer to FUSE_INIT

    def take_requests():
        while os.read(fuse, 1 << 20):
            pass

    threading.Thread(target=take_requests, daemon=True).start()


ACTIONS = {
    "userns": lambda _: check(libc.unshare(CLONE_NEWUSER | CLONE_NEWNS), "unshare"),
    "thread": end_main_thread,
    "unmount": lambda _: check(libc.umount2(b"/dev", DETACH), "umount"),
    "chroot": os.chroot,
    "enter": enter,
    "become": become,
    "rename": rename,
    "drop": drop_capabilities,
    "nodev": lambda _: mount("none", "/dev/nvidia0", None, AS_THE_HOOK | NODEV),
    "hang": hang,
    "open": lambda _: os.open(CHANNEL, os.O_RDWR),
    "opath": lambda _: os.open(CHANNEL, os.O_PATH),
}


def main(nodes, *arguments):
    split = arguments.index("--") if "--" in arguments else len(arguments)
    if arguments[split + 1 :]:
        mount_all(arguments[split + 1 :])
    probe.join(*arguments[:split])
    probe.serve(nodes, ACTIONS)


if __name__ == "__main__":
    main(*sys.argv[1:])
