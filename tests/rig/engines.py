"""Docker, containerd and Podman. Each starts on first use, and every container only sleeps."""

import json
import secrets
import socket

from tests.support.waiting import wait_until

from .container import Container

HOOK = "/usr/bin/nvidia-container-runtime-hook"
RUNTIME = "/usr/bin/nvidia-container-runtime"
IMAGE = "busybox"
ROOTFS = "/var/lib/rig/busybox"
MAPPED_ROOT = 100000
SLEEP = ("/bin/sleep", "86400")


def unique_name():
    return f"c-{secrets.token_hex(4)}"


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


class Docker:
    CONFIG = json.dumps(
        {
            "bridge": "none",
            "containerd": "/run/containerd/containerd.sock",
            "ip-forward": False,
            "iptables": False,
            "live-restore": True,
            "runtimes": {"nvidia": {"path": RUNTIME}},
            "storage-driver": "vfs",
        }
    )

    def __init__(self, rig, containerd, settings=None):
        """`settings` go into daemon.json. To use them, set `rig.docker` before anything has read it."""
        self._rig, self.containerd = rig, containerd
        rig.write("/etc/docker/daemon.json", json.dumps(json.loads(self.CONFIG) | (settings or {})))
        self.start()
        rig.sh(f"tar -C {ROOTFS} -c . | docker import - {IMAGE}")

    def start(self):
        self.process = self._rig.spawn("dockerd")
        wait_for_socket(self._rig, self.process, "/run/docker.sock")
        self("version")

    def __call__(self, *arguments, **options):
        """The output of the `docker` command."""
        return self._rig.run("docker", *arguments, **options).stdout.strip()

    def run(self, *options, name=None):
        name = name or unique_name()
        self("run", "--detach", "--network=host", f"--name={name}", *options, IMAGE, *SLEEP)
        return self.container(name)

    def container(self, name):
        id, pid = self("inspect", "--format={{.Id}} {{.State.Pid}}", name).split()
        return Container(self._rig, id, name, pid, ("docker", "rm", "--force", id))


class Podman:
    OCI_HOOK = json.dumps(
        {
            "version": "1.0.0",
            "hook": {"path": HOOK, "args": [HOOK, "prestart"]},
            "when": {"always": True},
            "stages": ["prestart"],
        }
    )
    # Without CAP_SYS_RESOURCE the default limits cannot be set.
    LIMITS = ("--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024", "--pids-limit=0")

    def __init__(self, rig):
        self._rig = rig
        manager = "systemd" if rig.version == 2 else "cgroupfs"
        engine = f'[engine]\nruntime = "runc"\ncgroup_manager = "{manager}"\nevents_logger = "none"\n'
        storage = (
            'driver = "vfs"\nrunroot = "/run/containers/storage"\ngraphroot = "/var/lib/containers/storage"'
        )
        rig.write("/etc/containers/containers.conf", engine)
        rig.write("/etc/containers/storage.conf", f"[storage]\n{storage}\n")
        rig.write("/usr/share/containers/oci/hooks.d/oci-nvidia-hook.json", self.OCI_HOOK)

    def __call__(self, *arguments, **options):
        """The output of the `podman` command."""
        return self._rig.run("podman", *arguments, **options).stdout.strip()

    def run(self, *options, name=None, user_namespace=False):
        name, rootfs = name or unique_name(), ROOTFS
        options = ("--detach", "--network=host", f"--name={name}", *self.LIMITS, *options)
        if user_namespace:
            rootfs = f"{ROOTFS}-{name}"
            self._rig.allow_user_namespaces()
            self._rig.sh(f"cp -a {ROOTFS} {rootfs}; chown -hR {MAPPED_ROOT}:{MAPPED_ROOT} {rootfs}")
            options += (f"--uidmap=0:{MAPPED_ROOT}:65536", f"--gidmap=0:{MAPPED_ROOT}:65536")
        self("run", *options, "--rootfs", rootfs, *SLEEP)
        id, pid = self("inspect", "--format={{.Id}} {{.State.Pid}}", name).split()
        return Container(self._rig, id, name, pid, ("podman", "rm", "--force", "--time=0", id))
