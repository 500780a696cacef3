"""A GPU container with NVIDIA's real libraries, and the processes that a test starts in it."""

import json
import re
import select
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.rig import GPUS, devices_of
from tests.support.waiting import PATIENCE

GPU = GPUS[0]
HARNESS, DRIVER, RUNTIME = "/opt/harness", "/opt/driver", "/opt/cuda"
CALLER = ("python3", "-IS", f"{HARNESS}/caller.py")
# The image has only busybox, so Python and glibc are the rig's.
MOUNTS = {"/usr": "/usr", "/usr/lib": "/lib", "/usr/lib64": "/lib64"}
MOUNTS |= {HARNESS: HARNESS, DRIVER: DRIVER, RUNTIME: RUNTIME, f"{HARNESS}/modules": "/sys/module"}

# No driver is behind the nodes, so an open that the cgroup allows fails too, but differently.
REFUSED, ALLOWED = "EPERM", "ENXIO"


def build_harness(folder):
    here = Path(__file__).parent
    (folder / "caller.py").write_text((here / "caller.py").read_text())
    # Without these, the libraries first try to load the modules.
    for module in ("nvidia", "nvidia_uvm"):
        (folder / "modules" / module).mkdir(parents=True)
        (folder / "modules" / module / "initstate").write_text("live\n")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "shim.so", here / "shim.c"], check=True)


def opens_in(text):
    """Maps each node in the shim's lines to the kernel's last answer."""
    return dict(re.findall(r"^open (\S+) (\w+)$", text, re.M))


class Result(NamedTuple):
    """Of a call, or of nvidia-smi. caller.py explains `threads` and `held`."""

    code: int
    message: str | None
    opens: dict
    threads: dict | None = None
    held: list | None = None

    @property
    def was_refused(self):
        return REFUSED in self.opens.values()

    @property
    def was_allowed(self):
        """If it opened nothing, it was neither allowed nor refused."""
        return set(self.opens.values()) == {ALLOWED}


class Process:
    """Under `docker exec`. It prints its PID first, and ends with its input."""

    def __init__(self, workload, *command):
        self._workload = workload
        line = workload.rig.command("docker", "exec", "--interactive", workload.container.id, *command)
        # Unbuffered, so that poll() knows of every line that is still to be read.
        self._client = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        workload.processes.append(self)
        self.container_pid = int(self._line())

    @property
    def pid(self):
        """Its PID in the rig, or None once it has ended."""
        return self._workload.pids().get(self.container_pid)

    def _line(self):
        output = select.poll()
        output.register(self._client.stdout, select.POLLIN)
        assert output.poll(1000 * PATIENCE), "the process does not answer"
        line = self._client.stdout.readline().decode()
        assert line, "the process is gone"
        return line

    def close(self):
        self._client.communicate(timeout=PATIENCE)


class Caller(Process):
    """It loads no library until it is told to make a call."""

    def call(self, name):
        """`name` is nvmlInit, cuInit or cudaGetDeviceCount."""
        self._client.stdin.write(f"{name}\n".encode())
        return self._result()

    def _result(self):
        before = ""
        while not (line := self._line()).startswith("{"):
            before += line
        return Result(opens=opens_in(before), **json.loads(line))


class Worker(Caller):
    """It makes a call as it starts, which gives `first`, and lives on whatever the result.

    A shell loop starts it again if it is killed.
    """

    def __init__(self, workload, call):
        super().__init__(
            workload, "sh", "-c", 'until "$@"; do echo $?; done 2>/dev/null', "sh", *CALLER, call
        )
        self.first = self._result()

    def wait_for_restart(self):
        """Returns the exit status that the supervisor saw. From then on, this stands for the new worker."""
        status, self.container_pid = int(self._line()), int(self._line())
        self.first = self._result()
        return status


class Workload:
    """The container gets GPU from the hook, so a reload takes it away. `options` are for `docker run`.

    With `answers`, the shim plays a driver that has those GPUs.
    """

    def __init__(self, rig, driver, *options, answers=()):
        self.rig, self.processes = rig, []
        environment = {
            "LD_LIBRARY_PATH": DRIVER,
            "LD_PRELOAD": f"{HARNESS}/shim.so",
            "CUDA_RUNTIME": f"{RUNTIME}/{driver.runtime.name}",
        }
        if answers:
            minors = "".join(str(gpu.minor) for gpu in answers)
            environment |= {"SHIM_MINORS": minors, "SHIM_VERSION": driver.version}
        self.container = rig.docker.run(
            f"--gpus=device={GPU.uuid}",
            *(f"--volume={source}:{target}:ro" for source, target in MOUNTS.items()),
            *(f"--env={name}={value}" for name, value in environment.items()),
            *options,
        )
        # The rig's probe is in the cgroup too, where the daemon would count it among the processes.
        self.container.close()

    def caller(self):
        return Caller(self, *CALLER)

    def worker(self, call):
        return Worker(self, call)

    def bystander(self):
        return Process(self, "sh", "-c", "echo $$; exec cat")

    def nvidia_smi(self, *arguments):
        done = self.rig.execute("docker", "exec", self.container.id, f"{DRIVER}/nvidia-smi", *arguments)
        return Result(done.returncode, done.stdout.strip(), opens_in(done.stderr))

    def refuse_only(self, number):
        """Has systemd rewrite the filter from a list that has all the other devices."""
        kept = devices_of(GPU) - {number}
        self.container.set_property(*(f"DeviceAllow=/dev/char/{each} rw" for each in kept))

    def pids(self):
        """Maps the PID in the container of each of its processes to that in the rig."""
        # rig.read() would give the host's PIDs.
        members = self.rig.output("cat", f"{self.container.directory}/cgroup.procs").split()
        lines = self.rig.execute("grep", "-h", "^NSpid:", *(f"/proc/{pid}/status" for pid in members)).stdout
        return {int(line.split()[-1]): int(line.split()[1]) for line in lines.splitlines()}

    def close(self):
        for process in self.processes:
            process.close()
