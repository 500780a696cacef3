"""Docker, containerd and Podman. Each starts on first use, and every container only sleeps."""

import secrets
import socket

from tests.support import engines
from tests.support.waiting import wait_until

from .container import Container

IMAGE = "busybox"
ROOTFS = "/var/lib/rig/busybox"
MAPPED_ROOT = 100000
SLEEP = ("/bin/sleep", "86400")


def wait_for_socket(rig, process, path):
    def listening():
        assert process.running, process.log
        # A killed engine leaves its socket file behind.
        with socket.socket(socket.AF_UNIX) as client:
            return client.connect_ex(str(rig.path(path))) == 0

    wait_until(listening, lambda: f"{path}:\n{process.log}")


class Containerd:
    def __init__(self, rig):
        self._rig = rig
        rig.write(
            "/etc/containerd/config.toml", 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n'
        )
        self.start()

    def start(self):
        self.process = self._rig.spawn("containerd")
        wait_for_socket(self._rig, self.process, "/run/containerd/containerd.sock")

    def run(self, *options, id=None, namespace="k8s.io"):
        """`ctr run`. The id is 64 hex digits, as the CRI plugin makes them."""
        id = id or secrets.token_hex(32)
        ctr = ("ctr", "--namespace", namespace)
        # The default share needs the cpu controller, which the rig's v2 tree may lack.
        options = ("--detach", "--null-io", "--cpu-shares=0", *options)
        self._rig.run(*ctr, "run", *options, "--rootfs", ROOTFS, id, *SLEEP)
        pid = self._rig.read(f"/run/containerd/io.containerd.runtime.v2.task/{namespace}/{id}/init.pid")
        removal = ("sh", "-c", f'"$@" task delete --force {id}; "$@" container delete {id}', "sh", *ctr)
        return Container(self._rig, id, id, pid, removal)


class Engine(engines.Engine):
    options = ("--network=host",)
    removal = ("rm", "--force")

    def container(self, name):
        id, pid = self.inspect(name)
        return Container(self.node, id, name, pid, (self.command, *self.removal, id))


class Docker(Engine):
    command = "docker"

    def __init__(self, rig, containerd, settings=None):
        """`settings` go into daemon.json. To use them, set `rig.docker` before anything has read it."""
        super().__init__(rig)
        self.containerd = containerd
        defaults = {
            "containerd": "/run/containerd/containerd.sock",
            "live-restore": True,
            "runtimes": {"nvidia": {"path": engines.RUNTIME}},
            "storage-driver": "vfs",
        }
        engines.configure_docker(rig, defaults | (settings or {}))
        self.start()
        rig.sh(f"tar -C {ROOTFS} -c . | docker import - {IMAGE}")

    def start(self):
        self.process = self.node.spawn("dockerd")
        wait_for_socket(self.node, self.process, "/run/docker.sock")
        self("version")

    def workload(self, name):
        return IMAGE, *SLEEP


class Podman(Engine):
    command = "podman"
    # Without CAP_SYS_RESOURCE the default limits cannot be set.
    options = (*Engine.options, "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024", "--pids-limit=0")
    removal = (*Engine.removal, "--time=0")

    def __init__(self, rig):
        super().__init__(rig)
        self._roots = {}
        manager = "systemd" if rig.version == 2 else "cgroupfs"
        engine = f'[engine]\nruntime = "runc"\ncgroup_manager = "{manager}"\nevents_logger = "none"\n'
        storage = (
            'driver = "vfs"\nrunroot = "/run/containers/storage"\ngraphroot = "/var/lib/containers/storage"'
        )
        rig.write("/etc/containers/containers.conf", engine)
        rig.write("/etc/containers/storage.conf", f"[storage]\n{storage}\n")
        engines.install_hook(rig)

    def workload(self, name):
        return "--rootfs", self._roots.get(name, ROOTFS), *SLEEP

    def run(self, *options, name=None, user_namespace=False):
        if user_namespace:
            name = name or f"mapped-{len(self._roots)}"
            root = self._roots[name] = f"{ROOTFS}-{name}"
            self.node.allow_user_namespaces()
            self.node.sh(f"cp -a {ROOTFS} {root}; chown -hR {MAPPED_ROOT}:{MAPPED_ROOT} {root}")
            options += (f"--uidmap=0:{MAPPED_ROOT}:65536", f"--gidmap=0:{MAPPED_ROOT}:65536")
        return super().run(*options, name=name)
