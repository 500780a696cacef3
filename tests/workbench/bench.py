"""A node whose every path points at things that the test made."""

import asyncio
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import urllib.request
import uuid
from pathlib import Path

import pytest

from reconciler import config
from reconciler.audit import audit
from reconciler.engine import Engine
from reconciler.output import report
from tests.rig.waiting import wait_until

from . import files
from .cgroup import Cgroup, remove_tree

CONTAINERD = "run/containerd/io.containerd.runtime.v2.task/k8s.io/{id}"
CHECKPOINT = "var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"


def _mount_point(version):
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, point, kind, options, *_ = line.split()
        if kind == "cgroup2" if version == 2 else kind == "cgroup" and "devices" in options.split(","):
            return Path(point)
    return pytest.skip(f"this host has no cgroup v{version} hierarchy for devices")


class Bench:
    def __init__(self, *versions):
        points = {version: _mount_point(version) for version in versions}
        self._folder = tempfile.TemporaryDirectory(prefix="workbench-")
        self.root = Path(self._folder.name)
        self.proc, self.nodes, self.dev = self.root / "proc", self.root / "nodes", self.root / "dev"
        self.checkpoint = self.root / CHECKPOINT
        self.config = self.root / "reconciler.toml"
        self.made, self.entries, self.cgroups, self._daemons = set(), [], [], []
        self.tops = {v: point / f"workbench-{secrets.token_hex(6)}" for v, point in points.items()}
        (self.root / "sys/fs/cgroup").mkdir(parents=True)
        self.nodes.mkdir()
        for version, top in self.tops.items():
            top.mkdir()
            (self.root / "sys/fs/cgroup" / ("devices" if version == 1 else "unified")).symlink_to(top)
        files.load_driver(self.proc)
        names = {"nvidiactl": files.CONTROL, "nvidia-uvm": files.UVM, "nvidia-uvm-tools": files.UVM_TOOLS}
        for name, number in (names | {f"nvidia{minor}": f"195:{minor}" for minor in range(4)}).items():
            files.make_node(self.dev / name, number)
        self.configure()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for daemon in self._daemons:
            daemon.kill()
            print(daemon.log[-4000:])
        for cgroup in self.cgroups:
            cgroup.stop()
        for cgroup in self.cgroups:
            cgroup.remove()
        for top in self.tops.values():
            remove_tree(top)
        self._folder.cleanup()
        assert not any("Traceback" in daemon.log for daemon in self._daemons)

    def configure(self, tables="", paths=None, **keys):
        """The sweep is out of the way unless a test asks for it, so that events must do the work."""

        def lines(table):
            return "".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in table.items())

        keys = {"listen": "127.0.0.1:0", "sweep_interval": 3600} | keys
        paths = {"root": self.root, "proc": self.proc, "nvml_library": self.root / "no-nvml.so"} | (
            paths or {}
        )
        files.write(self.config, f"{lines(keys)}[paths]\n{lines(paths)}{tables}\n")

    def cgroup(self, name):
        self.cgroups.append(Cgroup(self, name))
        return self.cgroups[-1]

    def hook_mounts(self, *minors, more=("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"), dev=None):
        names = [*more, *(f"nvidia{minor}" for minor in minors)]
        return [((dev or self.dev) / name, f"/dev/{name}") for name in names]

    def container(self, name="/k8s.io/{id}", bundle=CONTAINERD, mounted=(), id=None, wipe=True, **spec):
        """A running container that has just lost its GPUs."""
        id = id or secrets.token_hex(32)
        cgroup = self.cgroup(name.format(id=id))
        cgroup.id, cgroup.bundle = id, self.root / bundle.format(id=id)
        spec["cgroup"] = spec.get("cgroup", name).format(id=id)
        files.write(cgroup.bundle / "config.json", files.spec(**spec))
        if wipe:
            cgroup.wipe()
        return cgroup.start(mounted)

    def gpu_container(self, minor=0, **options):
        """Given its GPU by the hook."""
        env = [f"NVIDIA_VISIBLE_DEVICES={files.UUIDS[minor]}"]
        return self.container(env=env, hook=True, mounted=self.hook_mounts(minor), **options)

    def pod(self, ids=None, answer=None, pod_name="trainer", **options):
        """With `ids`, the kubelet allocates them first."""
        uid = str(uuid.uuid4())
        if ids:
            self.allocate(files.entry(uid, ids, answer))
        annotations = files.cri_annotations(uid, pod_name) | options.pop("annotations", {})
        pod = self.container(f"/kubepods/pod{uid}/{{id}}", annotations=annotations, **options)
        pod.uid = uid
        return pod

    def allocate(self, *entries):
        self.entries += entries
        files.write(self.checkpoint, files.checkpoint(*self.entries))

    def once(self, dry_run=False):
        """The JSON of `once`, with its exit status, from this process: it saves the start-up."""

        async def run():
            engine = Engine(config.load(str(self.config)).model_copy(update={"dry_run": dry_run}))
            try:
                await audit(engine)
                return report.build(engine)
            finally:
                await engine.close()

        result = asyncio.run(run())
        return Report(json.loads(result.model_dump_json()), result.exit_status)

    def command(self, *arguments, patch=""):
        """`patch` is Python that runs before the command line does, to stand in for another kernel."""
        program = f"{patch}\nfrom reconciler.cli import main\nmain()"
        return [sys.executable, "-c", program, *arguments, "--config", str(self.config)]

    def cli(self, *arguments, patch="", **env):
        env = os.environ | {"COLUMNS": "80"} | env
        result = subprocess.run(
            self.command(*arguments, patch=patch), capture_output=True, text=True, env=env
        )
        assert "Traceback" not in result.stderr
        return result

    def daemon(self, *arguments, patch=""):
        self._daemons.append(Daemon(self.command("run", *arguments, patch=patch), self.root))
        return self._daemons[-1].ready()


class Report(dict):
    def __init__(self, fields, status):
        super().__init__(fields)
        self.status = status
        self.codes = {finding["code"] for finding in self["findings"]}

    def of(self, cgroup):
        """Its entry, or None when it is not listed."""
        return next((entry for entry in self["containers"] if entry["cgroup"] == cgroup.name), None)

    def state(self, cgroup):
        return (self.of(cgroup) or {}).get("state")


class Daemon:
    def __init__(self, command, folder):
        self._log = folder / f"daemon-{secrets.token_hex(4)}.log"
        self._last_log = ""
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log)

    @property
    def log(self):
        if self._log.exists():
            self._last_log = self._log.read_text()
        return self._last_log

    def ready(self):
        wait_until(
            lambda: re.search(r'ready"?(}|$)', self.log, re.M) or self.process.poll() is not None, "readiness"
        )
        assert self.process.poll() is None, self.log
        return self

    @property
    def port(self):
        return int(
            wait_until(lambda: re.findall(r"serving metrics on 127.0.0.1:(\d+)", self.log), "a port")[-1]
        )

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.port}{path}", timeout=30) as response:
            return response.read().decode()

    def metric(self, name):
        """For a name with its labels, as in `source_up{source="docker"}`. None when it is absent."""
        match = re.search(rf"^gpu_cgroup_{re.escape(name)} (\S+)$", self.get("/metrics"), re.M)
        return match and float(match[1])

    def wait_for(self, name, value):
        wait_until(lambda: self.metric(name) == value, lambda: f"{name} = {value}, not {self.metric(name)}")

    def kill(self):
        self.process.kill()
        self.process.wait()
