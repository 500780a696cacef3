"""A booted root in namespaces and cgroups of its own, and the means to run things in it."""

import ctypes
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import hierarchies
from tests.support.guest import loopback, syscalls
from tests.support.images import CACHE
from tests.support.node import Node, checked
from tests.support.waiting import PATIENCE, wait_until

HERE = Path(__file__).parent
V1_CONTROLLERS = {"devices", "freezer", "cpuset", "cpu", "cpuacct", "pids"}
ENVIRONMENT = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}


class Unsupported(Exception):
    """This host cannot run the rig that was asked for."""


def own_cgroups(version):
    """Maps each hierarchy that a rig needs ("" for v2) to the directory of this process's cgroup."""
    if reason := hierarchies.lacking(version):
        raise Unsupported(reason)
    mounts, found = hierarchies.mounts(), {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, hierarchy, path = line.split(":", 2)
        first = hierarchy.split(",")[0]
        if first in mounts and first in (V1_CONTROLLERS if version == 1 else {""}):
            found[hierarchy] = Path(f"{mounts[first]}{path}")
    return found


class Sandbox(Node):
    def __init__(self, version, layers, share):
        parents = own_cgroups(version)
        self.version = version
        self.name = f"reconciler-rig-{secrets.token_hex(6)}"
        self.processes = []
        self._cgroups = [parent / self.name for parent in parents.values()]
        stage = CACHE / "stage"
        stage.mkdir(exist_ok=True)
        boot = ["sh", HERE / "boot.sh", stage, ":".join(map(str, layers)), " ".join(parents)]
        boot += [path for host, inside in share.items() for path in (Path(host).resolve(), inside)]
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", HERE / "keeper.py", ":".join(map(str, self._cgroups)), *boot],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=ENVIRONMENT,
            start_new_session=True,
        )
        line = self._keeper.stdout.readline()
        if not line:
            raise RuntimeError(self._keeper.communicate()[1])
        self.init_pid = int(line)

    def close(self):
        if self._keeper.returncode is None:
            _, errors = self._keeper.communicate("\n")
            for process in self.processes:
                process.reap()
            if self._keeper.returncode:
                raise RuntimeError(errors)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def command(self, *command):
        """The host's command line that runs `command` inside."""
        leaf = "init.scope/cgroup.procs" if self.version == 2 else "cgroup.procs"
        join = "".join(f"echo 0 >{shlex.quote(str(cgroup / leaf))} && " for cgroup in self._cgroups)
        enter = f'exec nsenter --target {self.init_pid} --all --root --wd -- "$@"'
        environment = [f"{key}={value}" for key, value in ENVIRONMENT.items()]
        return ["env", "-i", *environment, "sh", "-c", join + enter, "sh", *map(str, command)]

    def _execute(self, command, input="", timeout=4 * PATIENCE):
        done = subprocess.run(
            self.command(*command), input=input, capture_output=True, text=True, timeout=timeout
        )
        return done.returncode, done.stdout, done.stderr

    def run(self, *command, check=True, **options):
        done = self.execute(*command, **options)
        return checked(done) if check else done

    def enter_network(self):
        """Moves the calling thread into its network namespace."""
        with open(f"/proc/{self.init_pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    def request(self, route, **options):
        """From a thread in its network. Tests poll, and starting a client inside each time would be slow."""

        def enter_and_ask():
            self.enter_network()
            return loopback.get(route, **options)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_ask).result()

    def spawn(self, *command):
        """Starts a background process, which ends with the rig at the latest."""
        return Process(self, command)

    def write(self, path, text, mode=0o644):
        self.sh('mkdir -p "${1%/*}"; cat >"$1"; chmod "$2" "$1"', path, f"{mode:o}", input=text)

    def copy_in(self, source, path):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, self.path(path))

    def read(self, path):
        # A cgroup's files have no symlink on the way, and are read too often to start a process.
        is_cgroups = str(path).startswith("/sys/fs/cgroup/")
        return self.path(path).read_text() if is_cgroups else self.run("cat", path).stdout

    def attached(self, directory):
        return syscalls.attached(self.path(directory))

    def listxattr(self, path):
        return os.listxattr(self.path(path))

    def path(self, path):
        """The host's view of a path. An absolute symlink on the way would lead back out to the host."""
        return Path(f"/proc/{self.init_pid}/root{path}")


class Process:
    """A background process. `pid` is its number inside the rig."""

    def __init__(self, sandbox, command):
        self._sandbox = sandbox
        self.name = shlex.join(map(str, command))
        self._log = f"/run/rig/{secrets.token_hex(6)}.log"
        script = f'exec 2>{self._log}; echo $$; exec "$@" >&2'
        self._nsenter = subprocess.Popen(
            sandbox.command("sh", "-c", script, "sh", *command),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        with self._nsenter.stdout as output:
            self.pid = int(output.readline())
        sandbox.processes.append(self)

    @property
    def log(self):
        """Its standard output and error so far."""
        return self._sandbox.path(self._log).read_text(errors="replace")

    @property
    def running(self):
        return self._nsenter.poll() is None

    def send_signal(self, number):
        if number == signal.SIGCONT:
            # nsenter stops itself when its child stops, and passes the continuation on.
            self._nsenter.send_signal(number)
            # Until it has done so, another SIGSTOP would be undone.
            wait_until(lambda: not self._is_stopped(), f"{self.name} to continue")
            return
        self._sandbox.run("kill", f"-{int(number)}", self.pid, check=False)
        if number == signal.SIGSTOP:
            state = Path(f"/proc/{self._nsenter.pid}/status")
            wait_until(lambda: "State:\tT" in state.read_text(), f"{self.name} to stop")

    def _is_stopped(self):
        try:
            return "State:\tT" in self._sandbox.path(f"/proc/{self.pid}/status").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return False

    def wait(self):
        return self._nsenter.wait(PATIENCE)

    def stop(self, number=signal.SIGTERM):
        """Ends it and returns its exit status."""
        if self.running:
            self.send_signal(signal.SIGCONT)
            self.send_signal(number)
        return self.wait()

    def reap(self):
        self._nsenter.kill()
        self._nsenter.wait()
