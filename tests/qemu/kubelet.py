"""A kubelet on containerd, with the static CPU policy and the stand-in device plugin."""

import json

from tests.qemu.machine import Machine, wait_for
from tests.qemu.payload import PROBE_IMAGE
from tests.rig.standins.driver import GPUS
from tests.support.checkpoint import CHECKPOINT

MANIFESTS = "/etc/kubernetes/manifests"
RECONCILE_PERIOD = 5

CONTAINERD = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
BinaryName = "/usr/bin/nvidia-container-runtime"
SystemdCgroup = {systemd}
"""


def container(name: str, cpu: str = "100m", gpus: int = 0) -> dict:
    limits = {"cpu": cpu, "memory": "128Mi"} | ({"nvidia.com/gpu": gpus} if gpus else {})
    return {
        "name": name,
        "image": PROBE_IMAGE,
        "imagePullPolicy": "Never",
        "args": [name],
        "resources": {"limits": limits},
    }


class Kubelet:
    def __init__(self, machine: Machine, version: str, cgroup_driver: str, flags: str = "", **overrides):
        self.machine = machine
        systemd = json.dumps(cgroup_driver == "systemd")
        machine.write("/etc/containerd/config.toml", CONTAINERD.format(image=PROBE_IMAGE, systemd=systemd))
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "staticPodPath": MANIFESTS,
            "cgroupDriver": cgroup_driver,
            "cpuManagerPolicy": "static",
            "cpuManagerReconcilePeriod": f"{RECONCILE_PERIOD}s",
            "kubeReserved": {"cpu": "500m"},
            "authentication": {"webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "address": "127.0.0.1",
            "makeIPTablesUtilChains": False,
        }
        machine.write("/etc/kubernetes/kubelet.json", json.dumps(settings | overrides))
        arguments = f"--container-runtime-endpoint=unix:///run/containerd/containerd.sock {flags}"
        if int(version.split(".")[1]) <= 23:
            arguments += " --container-runtime=remote"
        machine.write("/etc/kubernetes/arguments", f"ARGUMENTS={arguments}\n")
        machine.run(
            f"mkdir -p {MANIFESTS}; ln -s /opt/tools/kubelet-{version} /usr/local/bin/kubelet\n"
            "systemctl start containerd; ctr -n k8s.io images import /opt/rig/probe.tar\n"
            "systemctl start kubelet"
        )

        # The kubelet empties the plugins' directory as it starts, and rejects a pod that comes too early.
        self.wait_for("test -S /var/lib/kubelet/device-plugins/kubelet.sock")
        uuids = " ".join(gpu.uuid for gpu in GPUS)
        machine.run(f"systemd-run --unit device-plugin python3 /opt/rig/device_plugin.py {uuids}")
        self.wait_for(f"grep -q {GPUS[0].uuid} {CHECKPOINT}")

    def wait_for(self, command: str) -> None:
        def succeeds() -> bool:
            self.machine.run("systemctl is-active kubelet")
            return self.machine.attempt(f"sleep 1; {command}").returncode == 0

        wait_for(succeeds, f"`{command}`")

    def create(self, name: str, *containers: dict, init: tuple[dict, ...] = ()) -> None:
        spec = {"hostNetwork": True, "initContainers": init, "containers": containers}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        self.machine.write(f"{MANIFESTS}/{name}.json", json.dumps(pod))

    def delete(self, name: str) -> None:
        self.machine.run(f"rm {MANIFESTS}/{name}.json")
