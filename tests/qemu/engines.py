"""Docker and Podman in the guest, and the choice of runc."""

import itertools
import json

from tests.qemu.container import COMPANIONS, Container, RootlessContainer
from tests.qemu.machine import Machine
from tests.qemu.payload import PROBE_IMAGE
from tests.rig.standins.driver import GPUS, Gpu

DEBIAN_RUNC = "1.1.5"
SID_RUNC = "1.3."
HOOKS = "--hooks-dir=/etc/rig-hooks"

numbers = itertools.count(1)


def use_runc(machine: Machine, version: str) -> None:
    binary = "/usr/sbin/runc" if version in (DEBIAN_RUNC, SID_RUNC) else f"/opt/tools/runc-{version}"
    assert version in machine.run(f"ln -sf {binary} /usr/local/sbin/runc; runc --version").splitlines()[0]


class Engine:
    command: str
    prefix = ""  # of each command line
    container_class = Container

    def __init__(self, machine: Machine):
        self.machine = machine
        self.names: list[str] = []
        self.shares = itertools.cycle((512, 768))
        self.has_image = False

    def __call__(self, arguments: str) -> str:
        return self.machine.run(f"{self.prefix}{self.command} {arguments}")

    def load_image(self) -> None:
        if not self.has_image:
            self("load -i /opt/rig/probe.tar")
            self.has_image = True

    def run(self, options: str) -> Container:
        self.load_image()
        name = f"{self.command}-{next(numbers)}"
        self.names.append(name)
        self(f"run -d --name {name} --network none {options} {PROBE_IMAGE} {name}")
        return self.container_class(self.machine, name)

    def update(self, container: Container) -> None:
        self(f"update --cpu-shares {next(self.shares)} {container.name}")

    def remove_containers(self) -> None:
        names, self.names = self.names, []
        if names:
            self(f"rm -f {' '.join(names)}")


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

    def run_with(self, gpu: Gpu, options: str = "") -> Container:
        """Through NVIDIA's OCI hook."""
        self.install_hook()
        return self.run(f"--runtime crun {HOOKS} -e NVIDIA_VISIBLE_DEVICES={gpu.uuid} {options}")

    def run_with_cdi(self, gpu: Gpu) -> Container:
        self.install_cdi_spec()
        return self.run(f"--runtime crun --device nvidia.com/gpu={gpu.uuid}")

    def install_cdi_spec(self) -> None:
        def edits(*paths: str) -> dict[str, object]:
            return {"deviceNodes": [{"path": path} for path in paths]}

        spec = {
            "cdiVersion": "0.5.0",
            "kind": "nvidia.com/gpu",
            "devices": [{"name": gpu.uuid, "containerEdits": edits(gpu.path)} for gpu in GPUS],
            "containerEdits": edits(*COMPANIONS) | {"env": ["NVIDIA_VISIBLE_DEVICES=void"]},
        }
        self.machine.write("/etc/cdi/nvidia.json", json.dumps(spec))

    def install_hook(self) -> None:
        hook = "/usr/bin/nvidia-container-runtime-hook"
        definition = {
            "version": "1.0.0",
            "hook": {"path": hook, "args": [hook, "prestart"]},
            "when": {"always": True},
            "stages": ["prestart"],
        }
        self.machine.write("/etc/rig-hooks/nvidia.json", json.dumps(definition))


class RootlessPodman(Podman):
    """The Podman of a user who lingers, as one who runs services does."""

    UID = 1000
    prefix = (
        f"setpriv --reuid={UID} --regid={UID} --init-groups "
        f"env -i --chdir=/ PATH=/usr/bin HOME=/home/tenant XDG_RUNTIME_DIR=/run/user/{UID} "
    )
    container_class = RootlessContainer

    def log_in(self) -> None:
        self.machine.run(
            f"id tenant || useradd --create-home --uid {self.UID} tenant\n"
            f"loginctl enable-linger tenant; systemctl start user@{self.UID}.service"
        )
