"""Containers without an engine: a real process in a real systemd scope, and a generated bundle.

The steps are runc's: the bundle, a process named as its init, the scope with its device list, the hook,
the exec. A GPU container gets the hook's mounts in a namespace of its own, and the hook's grant.
"""

import ctypes
import json
import os
import secrets
import shutil
import signal
import socket
import sys
import time
import traceback
from typing import NamedTuple

from dbus_fast import Variant

from . import systemd

sys.path.insert(0, "/opt/rig")

from standins.grants import grant
from standins.system import checked, number_of

HOOK = "/usr/bin/nvidia-container-runtime-hook"
BUNDLES = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"
PARENT = "/sys/fs/cgroup/kubepods.slice/kubepods-burstable.slice"
SHARED_NODES = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"]
DEFAULT_DEVICES = [(1, 3), (1, 5), (1, 7), (1, 8), (1, 9), (5, 0), (5, 2)]
PR_SET_NAME, CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE = 15, 0x20000, 1 << 12, 1 << 14, 1 << 18
# systemd revisits all its siblings for each new slice, but only once for those that come together.
# Many more would fill the socket, upon which dbus-fast drops the connection.
BATCH = 50

_libc = ctypes.CDLL(None, use_errno=True)
_running = {}  # by the cgroup's directory


class _Container(NamedTuple):
    pid: int
    bundle: str
    slice: str
    unit: str
    channel: socket.socket

    def has_moved(self):
        with open(f"/proc/{self.pid}/cgroup") as file:
            return self.unit in file.read()


def start(pods):
    """Returns the directory of each one's cgroup."""
    return [path for first in range(0, len(pods), BATCH) for path in _start(pods[first : first + BATCH])]


def stop(directories):
    ended = [_running.pop(directory) for directory in directories]
    for container in ended:
        os.kill(container.pid, signal.SIGKILL)
    for container in ended:
        os.waitpid(container.pid, 0)
    systemd.call_each("StopUnit", "ss", [[container.slice, "replace"] for container in ended])
    for container in ended:
        _wait_for(lambda name=container.slice: not os.path.exists(f"{PARENT}/{name}"), "a slice to go")
        shutil.rmtree(container.bundle)


def _start(pods):
    batch = [_create(pod) for pod in pods]
    for container in batch:
        container.channel.recv(1)
    systemd.call_each("StartTransientUnit", "ssa(sv)a(sa(sv))", [_scope(container) for container in batch])
    for container in batch:
        _wait_for(container.has_moved, container.unit)
        container.channel.send(b".")
    for container in batch:
        with container.channel:
            if error := container.channel.recv(65536):  # the exec closes it
                raise RuntimeError(error.decode())
    started = {f"{PARENT}/{container.slice}/{container.unit}": container for container in batch}
    _running.update(started)
    return started


def _create(pod):
    id = secrets.token_hex(32)
    bundle = f"{BUNDLES}/{id}"
    os.makedirs(bundle)
    _write(f"{bundle}/config.json", json.dumps(_spec(pod, id)))
    ours, theirs = socket.socketpair()
    if not (pid := os.fork()):
        try:
            _init(theirs, SHARED_NODES + pod["nodes"] if pod["nodes"] else [])
        except BaseException:
            theirs.sendall(traceback.format_exc().encode())
        finally:
            os._exit(1)
    theirs.close()
    _write(f"{bundle}/init.pid", str(pid))
    return _Container(pid, bundle, pod["slice"], f"cri-containerd-{id}.scope", ours)


def _init(parent, nodes):
    os.closerange(0, 3)  # holding the agent's output would hide the agent's death
    _libc.prctl(PR_SET_NAME, b"runc:[2:INIT]", 0, 0, 0)
    parent.send(b".")
    parent.recv(1)
    if nodes:
        checked(_libc.unshare(CLONE_NEWNS), "unshare")
        checked(_libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None), "mount")
        for node in map(os.fsencode, nodes):
            checked(_libc.mount(node, node, None, MS_BIND, None), "mount")
        grant(os.getpid(), [number_of(node) for node in nodes])
    os.execv("/bin/busybox", ["sleep", "86400"])


def _scope(container):
    allowed = [[f"/dev/char/{major}:{minor}", "rwm"] for major, minor in DEFAULT_DEVICES]
    properties = {
        "Slice": Variant("s", container.slice),
        "PIDs": Variant("au", [container.pid]),
        "Delegate": Variant("b", True),
        "DefaultDependencies": Variant("b", False),
        "DevicePolicy": Variant("s", "strict"),
        "DeviceAllow": Variant("a(ss)", [*allowed, ["char-pts", "rwm"], ["char-*", "m"], ["block-*", "m"]]),
    }
    return [container.unit, "fail", [list(pair) for pair in properties.items()], []]


def _spec(pod, id):
    """About the size of the CRI plugin's, since parsing it is part of the cost."""
    env = [f"SERVICE_{number}_PORT=tcp://10.96.0.{number}:443" for number in range(30)]
    capabilities = ["CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_KILL", "CAP_MKNOD", "CAP_SETUID"]
    points = ["/proc", "/dev", "/dev/pts", "/dev/mqueue", "/sys", "/sys/fs/cgroup", "/dev/shm", "/etc/hosts"]
    points += ["/dev/termination-log", "/etc/hostname", "/etc/resolv.conf", "/var/run/secrets/kubernetes.io"]
    rules = [
        {"allow": True, "type": "c", "major": a, "minor": b, "access": "rwm"} for a, b in DEFAULT_DEVICES
    ]
    annotations = {
        "container-type": "container",
        "container-name": pod["container"],
        "sandbox-name": pod["name"],
        "sandbox-namespace": pod["namespace"],
        "sandbox-uid": pod["uid"],
    }
    source = f"/var/lib/kubelet/pods/{pod['uid']}"
    return {
        "ociVersion": "1.0.2",
        "process": {
            "args": ["sleep", "86400"],
            "env": env + ([f"NVIDIA_VISIBLE_DEVICES={pod['variable']}"] if pod["nodes"] else []),
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
        },
        "root": {"path": "rootfs"},
        "mounts": [
            {"destination": point, "type": "bind", "source": source + point, "options": ["rbind", "rprivate"]}
            for point in points
        ],
        # NVIDIA's runtime, as a node's default, puts its hook in every container.
        "hooks": {"prestart": [{"path": HOOK, "args": [HOOK, "prestart"]}]},
        "annotations": {f"io.kubernetes.cri.{key}": value for key, value in annotations.items()},
        "linux": {
            "cgroupsPath": f"{pod['slice']}:cri-containerd:{id}",
            "resources": {"devices": [{"allow": False, "access": "rwm"}, *rules]},
        },
    }


def _write(path, text):
    with open(path, "w") as file:
        file.write(text)


def _wait_for(condition, what):
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited 30 s for {what}")
        time.sleep(0.002)
