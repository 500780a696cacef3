"""Containers without an engine: a real process in a real cgroup, and a generated bundle.

The steps are runc's: the bundle, a process named as its init, the cgroup with its device list, the hook,
the exec. A GPU container gets the hook's mounts in a namespace of its own, and the hook's grant.
"""

import ctypes
import json
import os
import shutil
import signal
import socket
import sys
import traceback
from typing import NamedTuple

from . import cgroupfs, scopes

sys.path.insert(0, "/opt/rig")

from standins.grants import grant
from standins.system import checked, number_of

HOOK = "/usr/bin/nvidia-container-runtime-hook"
BUNDLES = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"
SHARED_NODES = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"]
DEFAULT_DEVICES = [(1, 3), (1, 5), (1, 7), (1, 8), (1, 9), (5, 0), (5, 2)]
PR_SET_NAME, CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE = 15, 0x20000, 1 << 12, 1 << 14, 1 << 18
# systemd revisits all its siblings for each new slice, but only once for those that come together.
# Many more would fill the socket, upon which dbus-fast drops the connection.
BATCH = 50

_libc = ctypes.CDLL(None, use_errno=True)
_driver = scopes if os.path.exists("/sys/fs/cgroup/cgroup.controllers") else cgroupfs
_running = {}  # by the cgroup's directory


class _Container(NamedTuple):
    pid: int
    bundle: str
    parent: str
    id: str
    channel: socket.socket


def start(pods):
    """Returns the directory of each one's cgroup."""
    return [path for first in range(0, len(pods), BATCH) for path in _start(pods[first : first + BATCH])]


def stop(directories):
    ended = [_running.pop(directory) for directory in directories]
    for container in ended:
        os.kill(container.pid, signal.SIGKILL)
    for container in ended:
        os.waitpid(container.pid, 0)
    _driver.remove(ended)
    for container in ended:
        shutil.rmtree(container.bundle)


def _start(pods):
    batch = [_create(pod) for pod in pods]
    for container in batch:
        container.channel.recv(1)
    _driver.place(batch, DEFAULT_DEVICES)
    for container in batch:
        container.channel.send(b".")
    for container in batch:
        with container.channel:
            if error := container.channel.recv(65536):  # the exec closes it
                raise RuntimeError(error.decode())
    started = {_driver.directory(container): container for container in batch}
    _running.update(started)
    return started


def _create(pod):
    id = pod["id"]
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
    return _Container(pid, bundle, pod["parent"], id, ours)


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
        "annotations": {
            f"io.kubernetes.cri.{key}": value for key, value in annotations.items() if pod["is_pod"]
        },
        "linux": {
            "cgroupsPath": _driver.cgroups_path(pod["parent"], id),
            "resources": {"devices": [{"allow": False, "access": "rwm"}, *rules]},
        },
    }


def _write(path, text):
    with open(path, "w") as file:
        file.write(text)
