"""A kubelet with the static CPU policy and the stand-in device plugin."""

import itertools
import json
import time

from tests.qemu.container import Container
from tests.qemu.cri import Containerd, Runtime
from tests.qemu.machine import Machine, wait_for
from tests.qemu.payload import PROBE_IMAGE
from tests.rig.standins.driver import GPUS
from tests.support.checkpoint import CHECKPOINT

MANIFESTS = "/etc/kubernetes/manifests"
SOCKET = "/var/lib/kubelet/device-plugins/kubelet.sock"
RUNNING = "/run/systemd/units/invocation:kubelet.service"
HAS_EXITED = 99
RECONCILE_PERIOD = 5
# Collecting statistics takes much of the emulated CPU.
FEW_STATISTICS = "--housekeeping-interval=10m"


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
    def __init__(
        self,
        machine: Machine,
        version: str,
        cgroup_driver: str,
        flags: str = "",
        runtime: Runtime | None = None,
        **overrides,
    ):
        self.machine = machine
        self.runtime = runtime or Containerd()
        self._exclusive_pod = ""
        self._numbers = itertools.count(1)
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
            "runtimeRequestTimeout": "10m",
        }
        machine.write("/etc/kubernetes/kubelet.json", json.dumps(settings | overrides))
        arguments = f"{self.runtime.kubelet_flags(version)} {flags}"
        machine.write("/etc/kubernetes/arguments", f"ARGUMENTS={arguments}\n")
        machine.run(f"mkdir -p {MANIFESTS}; ln -s /opt/tools/kubelet-{version} /usr/local/bin/kubelet")
        self.runtime.start(machine, cgroup_driver)
        self.start()

    def start(self) -> None:
        """Starts the kubelet and the device plugin, and returns once the GPUs are registered."""
        self.machine.run("systemctl start kubelet")
        # The kubelet empties the plugins' directory as it starts, and rejects a pod that comes too early.
        self.wait_for(f"test -S {SOCKET}")
        uuids = " ".join(gpu.uuid for gpu in GPUS)
        self.machine.run(f"systemd-run --unit device-plugin python3 /opt/rig/device_plugin.py {uuids}")
        self.wait_for(f"grep -q {GPUS[0].uuid} {CHECKPOINT}")

    def stop(self) -> None:
        self.machine.run(f"systemctl stop device-plugin kubelet; rm -f {SOCKET}")

    def wait_for(self, command: str) -> None:
        def succeeds() -> bool:
            # Starting a process is slow in the guest, and would hold up what we are waiting for.
            time.sleep(2)
            done = self.machine.attempt(f"test -L {RUNNING} || exit {HAS_EXITED}; {command}")
            assert done.returncode != HAS_EXITED, "the kubelet has exited"
            return done.returncode == 0

        wait_for(succeeds, f"`{command}`")

    def create(self, name: str, *containers: dict, init: tuple[dict, ...] = (), **fields) -> None:
        spec = {"hostNetwork": True, "initContainers": init, "containers": containers, **fields}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        self.machine.write(f"{MANIFESTS}/{name}.json", json.dumps(pod))

    def delete(self, name: str) -> None:
        self.machine.run(f"rm {MANIFESTS}/{name}.json")

    def wait_for_periodic_update(self, *containers: Container) -> None:
        """Up to 1.21 the kubelet updates every container on each reconcile period."""
        files = " ".join(f"{self.runtime.runc_root}/{running.id}/state.json" for running in containers)
        # runc saves its state as an update ends. The first one to end may have begun before this call.
        for _ in range(2):
            self.machine.run("touch /run/rig/now")
            self.wait_for(f'for file in {files}; do test "$file" -nt /run/rig/now; done')

    def change_shared_pool(self, *containers: Container) -> None:
        """Starts a pod with a CPU of its own, or deletes it. Later kubelets update containers only then."""
        if self._exclusive_pod:
            self.delete(self._exclusive_pod)
            self._exclusive_pod, cpus = "", "0-1"
        else:
            self._exclusive_pod, cpus = f"exclusive-{next(self._numbers)}", "0"
            self.create(self._exclusive_pod, container(self._exclusive_pod, cpu="1"))
        for running in containers:
            self.wait_for(f"grep -qx 'Cpus_allowed_list:.{cpus}' /proc/{running.pid}/status")

    def assert_no_update_was_disturbed(self) -> None:
        # These are runc's words when the list that it reads back is not the one that it wrote.
        complaints = self.machine.run(f"journalctl -q -o cat -u kubelet -u {self.runtime.unit}")
        assert "resulting devices cgroup doesn't" not in complaints
