"""Docker and Podman in the guest, and the choice of runc."""

import itertools

from tests.qemu.container import Container, RootlessContainer
from tests.qemu.machine import Machine
from tests.qemu.payload import PROBE_IMAGE
from tests.rig.standins.driver import GPUS, Gpu
from tests.support import engines

DEBIAN_RUNC = "1.1.5"
SID_RUNC = "1.3."
# Not a default folder, so that only the containers that name it get the hook.
HOOKS_FOLDER = "/etc/rig-hooks"
HOOKS = f"--hooks-dir={HOOKS_FOLDER}"


def use_runc(machine: Machine, version: str) -> None:
    binary = "/usr/sbin/runc" if version in (DEBIAN_RUNC, SID_RUNC) else f"/opt/tools/runc-{version}"
    assert version in machine.run(f"ln -sf {binary} /usr/local/sbin/runc; runc --version").splitlines()[0]


class Engine(engines.Engine):
    options = ("--network=none",)
    container_class = Container

    def __init__(self, machine: Machine):
        super().__init__(machine)
        self.names: list[str] = []
        self.shares = itertools.cycle((512, 768))
        self.has_image = False

    def load_image(self) -> None:
        if not self.has_image:
            self("load", "-i", "/opt/rig/probe.tar")
            self.has_image = True

    def workload(self, name: str) -> tuple[str, ...]:
        self.load_image()
        self.names.append(name)  # now, because a start that fails also leaves a container
        return PROBE_IMAGE, name

    def container(self, name: str) -> Container:
        return self.container_class(self.node, name)

    def update(self, container: Container) -> None:
        self("update", f"--cpu-shares={next(self.shares)}", container.name)

    def remove_containers(self) -> None:
        names, self.names = self.names, []
        if names:
            self("rm", "-f", *names)


class Docker(Engine):
    command = "docker"
    cgroup_driver = None

    def start(self, runc: str = DEBIAN_RUNC, cgroup_driver: str = "systemd") -> None:
        use_runc(self.node, runc)
        if cgroup_driver != self.cgroup_driver:
            engines.configure_docker(self.node, engines.cgroup_driver(cgroup_driver))
            self.node.sh("systemctl start containerd; systemctl reset-failed; systemctl restart docker")
            self.cgroup_driver = cgroup_driver

    def run_with(self, gpu: Gpu, *options: str) -> Container:
        return self.run(f"--gpus=device={gpu.uuid}", *options)


class Podman(Engine):
    command = "podman"

    def run_with(self, gpu: Gpu, *options: str) -> Container:
        """Through NVIDIA's OCI hook."""
        self.install_hook()
        return self.run("--runtime=crun", HOOKS, f"--env=NVIDIA_VISIBLE_DEVICES={gpu.uuid}", *options)

    def run_with_cdi(self, gpu: Gpu) -> Container:
        self.install_cdi_spec()
        return self.run("--runtime=crun", f"--device=nvidia.com/gpu={gpu.uuid}")

    def install_cdi_spec(self) -> None:
        spec = engines.cdi_spec({gpu.uuid: [gpu.path] for gpu in GPUS}, engines.COMPANIONS)
        self.node.write("/etc/cdi/nvidia.json", spec)

    def install_hook(self) -> None:
        engines.install_hook(self.node, HOOKS_FOLDER)


class RootlessPodman(Podman):
    """The Podman of a user who lingers, as one who runs services does."""

    UID = 1000
    prefix = (
        *("setpriv", f"--reuid={UID}", f"--regid={UID}", "--init-groups", "env", "-i", "--chdir=/"),
        *("PATH=/usr/bin", "HOME=/home/tenant", f"XDG_RUNTIME_DIR=/run/user/{UID}"),
    )
    container_class = RootlessContainer

    def log_in(self) -> None:
        self.node.sh(
            f"id tenant || useradd --create-home --uid {self.UID} tenant\n"
            f"loginctl enable-linger tenant; systemctl start user@{self.UID}.service"
        )
