"""The container runtimes that a kubelet can use. Each is set up to run NVIDIA's hook as its users do."""

import json
import os
from pathlib import Path

import pytest

from tests.qemu.machine import Machine
from tests.qemu.payload import PROBE_IMAGE
from tests.support import engines


class Runtime:
    unit: str  # its systemd service
    runc_root: str  # where runc keeps the state of its containers

    def start(self, machine: Machine, cgroup_driver: str) -> None:
        """Starts the runtime, with the probe's image loaded."""
        raise NotImplementedError

    def kubelet_flags(self, version: str) -> str:
        raise NotImplementedError


class Containerd(Runtime):
    unit = "containerd"
    runc_root = "/run/containerd/runc/k8s.io"

    CONFIG = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
BinaryName = "{runtime}"
SystemdCgroup = {systemd}
"""

    def start(self, machine, cgroup_driver):
        systemd = json.dumps(cgroup_driver == "systemd")
        config = self.CONFIG.format(image=PROBE_IMAGE, runtime=engines.RUNTIME, systemd=systemd)
        machine.write("/etc/containerd/config.toml", config)
        # Every image is unpacked now, because a running kubelet takes most of the emulated CPU.
        machine.run("systemctl start containerd; ls /opt/rig/*.tar | xargs -n1 ctr -n k8s.io images import")

    def kubelet_flags(self, version):
        remote = " --container-runtime=remote" if int(version.split(".")[1]) <= 23 else ""
        return f"--container-runtime-endpoint=unix:///run/containerd/containerd.sock{remote}"


class Dockershim(Runtime):
    """Docker with nvidia as its default runtime, driven by the shim inside a kubelet before 1.24."""

    unit = "docker"
    runc_root = "/run/docker/runtime-runc/moby"

    def start(self, machine, cgroup_driver):
        nvidia = {"default-runtime": "nvidia", "runtimes": {"nvidia": {"path": engines.RUNTIME}}}
        engines.configure_docker(machine, nvidia | engines.cgroup_driver(cgroup_driver))
        machine.run("systemctl start containerd docker; docker load -i /opt/rig/probe.tar")

    def kubelet_flags(self, version):
        return f"--container-runtime=docker --pod-infra-container-image={PROBE_IMAGE}"


class CriO(Runtime):
    """CRI-O with NVIDIA's hook in hooks.d, as on OpenShift. The guest must have booted with `files()`."""

    VARIABLE = "REAL_CRIO"
    PROGRAMS = ("usr/bin/crio", "usr/bin/pinns")

    unit = "crio"
    runc_root = "/run/runc"

    CONFIG = """[crio.runtime]
default_runtime = "{name}"
cgroup_manager = "{cgroup_driver}"
disable_hostport_mapping = true
hooks_dir = ["/usr/share/containers/oci/hooks.d"]
[crio.runtime.runtimes.{name}]
runtime_root = "/run/{name}"
monitor_path = "/usr/bin/conmon"
monitor_cgroup = "pod"
[crio.image]
pause_image = "{image}"
pause_command = "/probe"
"""
    # The kubelet needs the cpuset controller, which systemd enables only if some unit asks for it.
    SERVICE = "[Service]\nType=notify\nDelegate=yes\nExecStart=/usr/bin/crio\nTimeoutStartSec=0\n"

    def __init__(self, oci_runtime: str):
        self.oci_runtime = oci_runtime

    @classmethod
    def files(cls) -> dict[str, Path]:
        """The installed copy's programs, by their path in the guest. Skips the test if there is none."""
        if not os.environ.get(cls.VARIABLE):
            pytest.skip(f"needs CRI-O: set {cls.VARIABLE} to a folder with an installed copy")
        folder = Path(os.environ[cls.VARIABLE])
        for name in cls.PROGRAMS:
            assert (folder / name).is_file(), f"{cls.VARIABLE} names {folder}, which has no {name}"
        return {name: folder / name for name in cls.PROGRAMS}

    def start(self, machine, cgroup_driver):
        hook = {
            "version": "1.0.0",
            "hook": {"path": engines.HOOK, "args": ["nvidia-container-runtime-hook", "prestart"]},
            "when": {"always": True, "commands": [".*"]},
            "stages": ["prestart"],
        }
        machine.write(f"{engines.HOOKS}/oci-nvidia-hook.json", json.dumps(hook))
        config = self.CONFIG.format(name=self.oci_runtime, cgroup_driver=cgroup_driver, image=PROBE_IMAGE)
        machine.write("/etc/crio/crio.conf.d/10-rig.conf", config)
        machine.write("/etc/systemd/system/crio.service", self.SERVICE)
        # Podman and CRI-O share one image store.
        machine.run("podman load -i /opt/rig/probe.tar; systemctl start crio")

    def kubelet_flags(self, version):
        return "--container-runtime-endpoint=unix:///var/run/crio/crio.sock"
