"""The container runtimes that a kubelet can use. Each is set up to run NVIDIA's hook as its users do."""

import json

from tests.qemu.machine import Machine
from tests.qemu.payload import PROBE_IMAGE

NVIDIA_RUNTIME = "/usr/bin/nvidia-container-runtime"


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
        config = self.CONFIG.format(image=PROBE_IMAGE, runtime=NVIDIA_RUNTIME, systemd=systemd)
        machine.write("/etc/containerd/config.toml", config)
        machine.run("systemctl start containerd; ctr -n k8s.io images import /opt/rig/probe.tar")

    def kubelet_flags(self, version):
        remote = " --container-runtime=remote" if int(version.split(".")[1]) <= 23 else ""
        return f"--container-runtime-endpoint=unix:///run/containerd/containerd.sock{remote}"


class Dockershim(Runtime):
    """Docker with nvidia as its default runtime, driven by the shim inside a kubelet before 1.24."""

    unit = "docker"
    runc_root = "/run/docker/runtime-runc/moby"

    def start(self, machine, cgroup_driver):
        settings = {
            "default-runtime": "nvidia",
            "runtimes": {"nvidia": {"path": NVIDIA_RUNTIME}},
            "exec-opts": [f"native.cgroupdriver={cgroup_driver}"],
            "bridge": "none",
            **dict.fromkeys(("iptables", "ip-forward", "ip-masq"), False),
        }
        machine.write("/etc/docker/daemon.json", json.dumps(settings))
        machine.run("systemctl start containerd docker; docker load -i /opt/rig/probe.tar")

    def kubelet_flags(self, version):
        return f"--container-runtime=docker --pod-infra-container-image={PROBE_IMAGE}"
