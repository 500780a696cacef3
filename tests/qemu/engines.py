"""Docker and Podman in the guest, and the choice of runc."""

import itertools
import json

from tests.qemu.container import Container
from tests.qemu.machine import Machine
from tests.qemu.payload import PROBE_IMAGE
from tests.rig.standins.driver import Gpu

DEBIAN_RUNC = "1.1.5"

numbers = itertools.count(1)


def use_runc(machine: Machine, version: str) -> None:
    binary = "/usr/sbin/runc" if version == DEBIAN_RUNC else f"/opt/tools/runc-{version}"
    assert version in machine.run(f"ln -sf {binary} /usr/local/sbin/runc; runc --version").splitlines()[0]


class Engine:
    command: str

    def __init__(self, machine: Machine):
        self.machine = machine
        self.names: list[str] = []
        self.shares = itertools.cycle((512, 768))
        self.has_image = False

    def run(self, options: str) -> Container:
        if not self.has_image:
            self.machine.run(f"{self.command} load -i /opt/rig/probe.tar")
            self.has_image = True
        name = f"{self.command}-{next(numbers)}"
        self.names.append(name)
        self.machine.run(f"{self.command} run -d --name {name} --network none {options} {PROBE_IMAGE} {name}")
        return Container(self.machine, name)

    def update(self, container: Container) -> None:
        self.machine.run(f"{self.command} update --cpu-shares {next(self.shares)} {container.name}")

    def remove_containers(self) -> None:
        names, self.names = self.names, []
        if names:
            self.machine.run(f"{self.command} rm -f {' '.join(names)}")


class Docker(Engine):
    command = "docker"
    cgroup_driver = None

    def start(self, runc: str = DEBIAN_RUNC, cgroup_driver: str = "systemd") -> None:
        use_runc(self.machine, runc)
        if cgroup_driver != self.cgroup_driver:
            settings = {
                "exec-opts": [f"native.cgroupdriver={cgroup_driver}"],
                "bridge": "none",
                **dict.fromkeys(("iptables", "ip-forward", "ip-masq"), False),
            }
            self.machine.write("/etc/docker/daemon.json", json.dumps(settings))
            self.machine.run("systemctl start containerd; systemctl reset-failed; systemctl restart docker")
            self.cgroup_driver = cgroup_driver

    def run_with(self, gpu: Gpu, options: str = "") -> Container:
        return self.run(f"--gpus device={gpu.uuid} {options}")


class Podman(Engine):
    command = "podman"

    def run_with(self, gpu: Gpu) -> Container:
        hook = "/usr/bin/nvidia-container-runtime-hook"
        definition = {
            "version": "1.0.0",
            "hook": {"path": hook, "args": [hook, "prestart"]},
            "when": {"always": True},
            "stages": ["prestart"],
        }
        self.machine.write("/etc/rig-hooks/nvidia.json", json.dumps(definition))
        return self.run(f"--runtime crun --hooks-dir /etc/rig-hooks -e NVIDIA_VISIBLE_DEVICES={gpu.uuid}")
