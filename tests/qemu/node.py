"""A booted guest with everything that the tests drive."""

from tests.qemu.driver import Driver
from tests.qemu.engines import Docker, Podman
from tests.qemu.machine import Machine
from tests.qemu.product import Reconciler


class Node:
    def __init__(self, machine: Machine):
        self.machine = machine
        self.run = machine.run
        self.driver = Driver(machine)
        self.docker = Docker(machine)
        self.podman = Podman(machine)
        self.reconciler = Reconciler(machine)

    def reload_systemd(self) -> None:
        self.machine.systemctl("daemon-reload")

    def reexec_systemd(self) -> None:
        self.machine.systemctl("daemon-reexec")

    def reset(self) -> None:
        """Undoes a test, so that the next one can share the boot."""
        self.docker.remove_containers()
        self.podman.remove_containers()
        self.driver.unload()
        self.reconciler.configure()
        self.run("sysctl net.core.bpf_jit_harden=0 kernel.kptr_restrict=0")
