"""One running QEMU guest, and the line to its agent."""

import json
import socket
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tests.qemu.image import Image
from tests.support.node import Node
from tests.support.waiting import wait_until

# Emulation on a busy host is slow and uneven, so every limit is generous.
TIMEOUT = 300

# QEMU's options for each architecture, and the name of its serial port.
BOARDS = {"x86_64": ((), "ttyS0"), "aarch64": (("-machine", "virt", "-cpu", "cortex-a72"), "ttyAMA0")}

# Every denial is logged, even one that a profile asks to hide.
WITH_APPARMOR = "apparmor.audit=noquiet sysctl.kernel.printk_ratelimit=0"


def wait_for(condition: Callable[[], Any], what: str, timeout: float = TIMEOUT) -> Any:
    """Each question costs the guest time, so it is asked less often than a rig."""
    return wait_until(condition, what, timeout, longest_pause=0.5)


def emulator(image: Image, console: Path, kernel_arguments: str, threads: str) -> list[str | Path]:
    """QEMU's command line, without disks and network."""
    board, serial_port = BOARDS[image.machine]
    arguments = f"root=/dev/vda rw init=/rig-init console={serial_port} quiet panic=-1 mitigations=off"
    return [
        # It dies with the test run, however that ends.
        *("setpriv", "--pdeathsig", "KILL", f"qemu-system-{image.machine}", *board),
        *("-accel", f"tcg,thread={threads}", "-smp", "2", "-m", "3G"),
        *("-nodefaults", "-display", "none", "-no-reboot"),
        *("-kernel", image.kernel, "-initrd", image.initrd, "-append", f"{arguments} {kernel_arguments}"),
        *("-serial", f"file:{console}", "-device", "virtio-rng-pci"),
    ]


class Machine(Node):
    wait_until = staticmethod(wait_for)

    def __init__(
        self,
        image: Image,
        payload: Path,
        cgroups: str,
        console: Path,
        network: Sequence[str] = ("-nic", "none"),
        threads: str = "multi",
        apparmor: bool = False,
    ):
        self.version = 1 if cgroups == "v1" else 2
        kernel_arguments = (
            f"tsc=reliable systemd.unit=rig.target systemd.unified_cgroup_hierarchy={int(cgroups == 'v2')} "
        ) + (WITH_APPARMOR if apparmor else "apparmor=0")
        self.line, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [
                    *emulator(image, console, kernel_arguments, threads),
                    *network,
                    *("-drive", f"file={image.disk},format=raw,if=virtio,snapshot=on"),
                    *("-drive", f"file={payload},format=raw,if=virtio,readonly=on"),
                    *("-chardev", f"socket,id=agent,fd={theirs.fileno()}"),
                    *("-device", "virtio-serial-pci", "-device", "virtserialport,chardev=agent"),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self.line.settimeout(2 * TIMEOUT)
        self.answers = self.line.makefile()
        try:
            assert self.answers.readline() == "ready\n", f"the guest did not boot: see {console}"
            if apparmor:
                self.run("systemctl start apparmor; systemctl is-active apparmor")
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.answers.close()
        self.line.close()

    def call(self, name: str, *arguments: object) -> Any:
        """Calls a function of guest/agent.py."""
        self.line.sendall(json.dumps([name, *arguments]).encode() + b"\n")
        answer = json.loads(self.answers.readline())
        assert "error" not in answer, f"{name}{arguments} failed in the guest:\n{answer['error']}"
        return answer["result"]

    def _execute(self, command: list[str]) -> list:
        return self.call("run", command, TIMEOUT)

    def attempt(self, script: str) -> subprocess.CompletedProcess:
        return self.execute("sh", "-ec", script)

    run = Node.sh

    def write(self, path: str, text: str) -> None:
        self.call("write", path, text)

    def read(self, path: str) -> str:
        return self.call("read", path)

    def attached(self, directory: str) -> list[int]:
        return self.call("attached", directory)

    def listxattr(self, path: str) -> list[str]:
        return self.call("listxattr", path)

    def request(self, route: str) -> list:
        return self.call("get", route)
