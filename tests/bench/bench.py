"""A rig with the measuring agent in it, and the means to run the reconciler there."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import released
from tests.rig import GPUS, Rig, devices_of, wait_until
from tests.rig.image import VENV
from tests.rig.product import UNIT
from tests.support import packages

from . import machine

GUEST = "/opt/bench"
BUNDLE = "/opt/gpu-cgroup-reconciler"
RELEASED = "/opt/released"
PYTHON = f"{VENV}/bin/python3"
AT_PRIORITY = ("python3", "-IS", f"{GUEST}/guest/priority.py")
NICE = re.search(r"(?m)^Nice=(.*)", UNIT.read_text())[1]
SOURCES = ("driver", "cgroups", "checkpoint", "docker", "systemd", "inotify", "uevents")


@dataclass(frozen=True)
class Options:
    case: str
    quick: bool
    packaged: bool
    profile: Path | None
    wipes: list | None
    disturbances: list | None
    cgroups: list | None
    versions: dict  # each rig adds its own
    released: bool = False

    def pick(self, full, quick):
        return quick if self.quick else full


class Bench:
    """A context manager. With `pinned`, all in the rig shares one CPU, and probers get another."""

    def __init__(self, options, version=2, *, runc="1.1.5", pinned=False, mig=False):
        self._options = options
        cpus = sorted(os.sched_getaffinity(0))
        self.cpus, self.prober_cpu = ([cpus[0]] if pinned else cpus), cpus[-1]
        with contextlib.ExitStack() as stack:
            share = {}
            if options.profile:
                options.profile.mkdir(parents=True, exist_ok=True)
                share[options.profile] = "/profiles"
            # The harness itself keeps off the prober's CPU too.
            stack.callback(os.sched_setaffinity, 0, cpus)
            os.sched_setaffinity(0, self.cpus)
            rig = self.rig = stack.enter_context(Rig(version, runc=runc, share=share, mig=mig))
            about = f"cgroup v{version} rig" + (" with old runc" if runc == "rc93" else "")
            options.versions[about] = machine.versions(rig)
            shutil.copytree(Path(__file__).parent / "guest", rig.path(f"{GUEST}/guest"))
            if options.packaged:
                subprocess.run(["tar", "-xf", packages.artifact("tar"), "-C", rig.path("/opt")], check=True)
            if options.profile:
                shutil.copy(Path(sys.executable).parent / "py-spy", rig.path("/usr/local/bin"))
            self._agent = subprocess.Popen(
                rig.command("env", "-C", GUEST, PYTHON, "-m", "guest.agent"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            self._stack = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()
        with contextlib.suppress(BrokenPipeError):
            self._agent.communicate()

    def call(self, function, *arguments, **keywords):
        """Runs "MODULE.FUNCTION" of guest/ inside the rig."""
        print(json.dumps([function, arguments, keywords]), file=self._agent.stdin, flush=True)
        answer = self._agent.stdout.readline()
        if not answer:
            raise RuntimeError(f"{function} failed in the rig")
        return json.loads(answer)

    def gpu_container(self, *options):
        """A real Docker container, given a GPU by the hook."""
        return self.rig.docker.run("--gpus", f"device={GPUS[0].uuid}", *options)

    @contextlib.contextmanager
    def new_target(self, *options):
        """A GPU container that no earlier repairer has touched."""
        container = self.gpu_container(*options)
        self.pin()
        yield self.target(container)
        container.remove()

    def target(self, container):
        """How the guest's functions are told of a container."""
        return self.target_at(container.directory, GPUS[0]) | {"id": container.id}

    def target_at(self, directory, gpu):
        devices = sorted(devices_of(gpu))
        self.rig.make_probe_nodes(devices)
        return {"directory": directory, "devices": devices, "cpu": self.prober_cpu}

    def pin(self):
        """Joining a cpuset resets a process's CPUs, so what was inherited is not enough."""
        self.call("processes.pin_all", self.cpus)

    def unpin(self):
        """Until the next pin(), for a set-up that is slow on one CPU."""
        self.call("processes.pin_all", [*self.cpus, self.prober_cpu])

    @contextlib.contextmanager
    def running(self, *command, nice=NICE):
        cpus = ",".join(map(str, self.cpus))
        process = self.rig.spawn("taskset", "-c", cpus, *AT_PRIORITY, nice, *command)
        try:
            yield process
            assert process.running, f"{process.name} exited:\n{process.log[-4000:]}"
        finally:
            process.stop()

    @contextlib.contextmanager
    def helper(self, module, *arguments, nice=NICE):
        """A program of guest/, once it has said that it is ready."""
        with self.running(
            "env", "-C", GUEST, PYTHON, "-m", f"guest.{module}", *arguments, nice=nice
        ) as process:
            wait_until(lambda: "ready" in process.log, lambda: f"{module}:\n{process.log}")
            yield process

    def floor(self, mode, target):
        """guest/floor.py, repairing that container."""
        return self.helper("floor", mode, target["directory"], *target["devices"])

    def configure(self, prevent=False, **settings):
        self.rig.reconciler.configure(prevent=prevent, **settings)

    def reconciler(self, who="daemon"):
        """The start of a command that runs the checkout's code, or for "released" the last release's."""
        if who != "released" and not self._options.released:
            return ["env", f"{BUNDLE}/bin/reconciler" if self._options.packaged else "reconciler"]
        environment = ["env", f"PYTHONPATH={RELEASED}"]
        if not self.rig.path(RELEASED).exists():
            try:
                released.unpack(self.rig.path(RELEASED), commit=released.LATEST)
            except pytest.skip.Exception as error:
                raise RuntimeError(error.msg) from None
            self.rig.run("python3", "-m", "compileall", "-q", RELEASED)
            where = self.rig.run(*environment, PYTHON, "-c", "import reconciler; print(reconciler.__file__)")
            assert where.stdout.startswith(RELEASED), f"the released code is hidden by {where.stdout}"
        return [*environment, "reconciler"]

    @contextlib.contextmanager
    def daemon(self, label="daemon", who="daemon", patch=(), **settings):
        """`reconciler run`, after its first pass. `label` names its profile, and `patch` runs before it."""
        self.configure(**settings)
        command = self.reconciler(who)
        if patch:
            command[-1:] = self.rig.reconciler.command(patch)
        with self.running(*command, "run") as process:
            self.call("client.wait_until_ready", process.pid)
            if who == "released" or not (spy := self.spy(label)):
                yield process
                return
            # Above the daemon, or on a shared CPU it would only ever see it asleep.
            profiler = self.rig.spawn(*AT_PRIORITY, -20, *spy, "--pid", process.pid)
            try:
                yield process
            finally:
                profiler.stop(signal.SIGINT)

    def spy(self, label):
        """The start of a py-spy command that writes collapsed stacks, or None without --profile."""
        if not self._options.profile:
            return None
        stem = f"{self._options.case}-{label}"
        number = len(list(self._options.profile.glob(f"{stem}-*.txt"))) + 1
        output = f"/profiles/{stem}-{number}.txt"
        return ["py-spy", "record", "--nonblocking", "--rate=500", "--format=raw", f"--output={output}"]

    def samples(self, name):
        families = text_string_to_metric_families(self.call("client.metric", f"gpu_cgroup_{name}"))
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(sample.value for sample in self.samples(name) if labels.items() <= sample.labels.items())

    def wait_for_healthy(self, count):
        """Until the daemon lists just that many containers, all with their devices."""
        states = {}

        def is_so():
            states.update((sample.labels["state"], sample.value) for sample in self.samples("containers"))
            return states["ok"] + states["repaired"] == sum(states.values()) == count

        wait_until(is_so, lambda: f"{count} healthy containers; the daemon has {states}")

    def wait_for_sources(self):
        for source in SOURCES:
            wait_until(lambda name=source: self.metric("source_up", source=name), f"the source {source}")
