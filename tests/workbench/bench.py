"""A node whose every path points at things that the test made."""

import asyncio
import io
import json
import logging
import os
import secrets
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import pytest

from reconciler import config
from reconciler.commands.explain import explain
from reconciler.commands.history import history
from reconciler.commands.once import once
from reconciler.commands.release import release
from reconciler.reconcile.engine import Engine
from tests import patches
from tests.support import checkpoint, hierarchies
from tests.support.crashes import assert_no_crash, uncrashed
from tests.support.history import History
from tests.support.probed import Nodes
from tests.support.product import toml
from tests.support.report import Report

from . import files, shapes
from .cgroup import BASE, Cgroup, remove_tree
from .daemon import Daemon
from .processes import Processes

CONTAINERD = "run/containerd/io.containerd.runtime.v2.task/k8s.io/{id}"
CHECKPOINT = checkpoint.CHECKPOINT.lstrip("/")
TOOLKIT = "etc/nvidia-container-runtime/config.toml"


def _mount_point(version):
    return hierarchies.mount_point(version) or pytest.skip(hierarchies.lacking(version))


class Bench:
    """A crash fails the test, unless `expected_crash` is set to a pattern that matches the lines about it."""

    def __init__(self, *versions):
        points = {version: _mount_point(version) for version in versions}
        self._folder = tempfile.TemporaryDirectory(prefix="workbench-")
        self.root = Path(self._folder.name)
        self.proc, self.nodes, self.dev = self.root / "proc", self.root / "nodes", self.root / "dev"
        self.checkpoint = self.root / CHECKPOINT
        self.config = self.root / "reconciler.toml"
        self.history = History(self._incidents)
        self.history_file = self.root / "var/lib/gpu-cgroup-reconciler/history.db"
        self.processes = Processes(self)
        self.probe_nodes = Nodes(self.nodes)
        self.entries, self.cgroups, self._daemons = [], [], []
        self.tops = {v: point / f"workbench-{secrets.token_hex(6)}" for v, point in points.items()}
        (self.root / "sys/fs/cgroup").mkdir(parents=True)
        self.nodes.mkdir()
        for version, top in self.tops.items():
            top.mkdir()
            (self.root / "sys/fs/cgroup" / ("devices" if version == 1 else "unified")).symlink_to(top)
        files.load_driver(self.proc)
        names = {"nvidiactl": files.CONTROL, "nvidia-uvm": files.UVM, "nvidia-uvm-tools": files.UVM_TOOLS}
        names |= {f"nvidia{minor}": f"195:{minor}" for minor in range(4)} | {"nvidia-modeset": "195:254"}
        names |= {f"nvidia-caps/nvidia-cap{minor}": f"511:{minor}" for minor in (1, 2, *files.INSTANCES)}
        names |= {"nvidia-caps-imex-channels/channel3": "234:3"}
        for name, number in names.items():
            files.make_node(self.dev / name, number)
        self.configure()
        self.expected_crash = None
        # The log of what runs in the test's own process.
        self._log = logging.StreamHandler(io.StringIO())
        self._log.setLevel(logging.ERROR)
        logging.getLogger().addHandler(self._log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        logging.getLogger().removeHandler(self._log)
        for daemon in self._daemons:
            daemon.kill()
            print(daemon.log[-4000:])
        self.processes.close()
        for cgroup in self.cgroups:
            cgroup.stop()
        for cgroup in self.cgroups:
            cgroup.remove()
        for top in self.tops.values():
            remove_tree(top)
        self._folder.cleanup()
        logs = self._log.stream.getvalue(), *(daemon.log for daemon in self._daemons)
        assert_no_crash(*logs, expected=self.expected_crash)

    def configure(self, tables="", paths=None, **keys):
        """The sweep is out of the way unless a test asks for it, so that events must do the work."""
        keys = {"listen": "127.0.0.1:0", "sweep_interval": 3600} | keys
        paths = {"root": self.root, "proc": self.proc, "nvml_library": self.root / "no-nvml.so"} | (
            paths or {}
        )
        files.write(self.config, f"{toml(keys)}[paths]\n{toml(paths)}{tables}\n")

    def use_runc(self, version):
        """Configures a runc that only tells its version."""
        runc = self.root / "runc"
        files.write(runc, f"#!/bin/sh\necho runc version {version}\n")
        runc.chmod(0o755)
        self.configure(paths={"runc": runc})

    def cgroup(self, name):
        self.cgroups.append(Cgroup(self, name))
        return self.cgroups[-1]

    def hook_mounts(self, *minors, more=("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"), dev=None):
        names = [*more, *(f"nvidia{minor}" for minor in minors)]
        return [((dev or self.dev) / name, f"/dev/{name}") for name in names]

    def container(
        self, name="/k8s.io/{id}", bundle=CONTAINERD, mounted=(), id=None, wipe=True, granted=None, **spec
    ):
        """A running container. Unless told otherwise, a loss has left nothing of its first filter.

        With `granted` it is healthy instead: it has the spec's devices, and these from the hook.
        """
        id = id or secrets.token_hex(32)
        cgroup = self.cgroup(name.format(id=id))
        cgroup.id, cgroup.bundle = id, self.root / bundle.format(id=id)
        spec["cgroup"] = spec.get("cgroup", name).format(id=id)
        files.write(cgroup.bundle / "config.json", files.spec(**spec))
        if granted is not None:
            in_spec = shapes.allow(*spec.get("devices", {}).values(), access=spec.get("access", "rwm"))
            cgroup.create([*BASE, *in_spec], granted)
        elif wipe:
            cgroup.wipe()
        return cgroup.start(mounted)

    def sleeper(self, **spec):
        """A wiped container whose process only sleeps, for when there must be very many."""
        id = secrets.token_hex(32)
        cgroup = self.cgroup(f"/k8s.io/{id}").wipe()
        files.write(self.root / CONTAINERD.format(id=id) / "config.json", files.spec(cgroup.name, **spec))
        return cgroup.start_sleeping()

    def by_hook(self, *minors, variable=None, nodes=()):
        """The options for a container into which the hook put these GPUs, and these other nodes."""
        variable = ",".join(files.UUIDS[minor] for minor in minors) if variable is None else variable
        mounted = self.hook_mounts(*minors) + self.hook_mounts(more=nodes)
        return {"env": [f"NVIDIA_VISIBLE_DEVICES={variable}"], "hook": True, "mounted": mounted}

    def healthy(self, *minors, variable=None, make=None, **options):
        """A container, or what `make` makes, as it is just after the hook gave it these GPUs."""
        given = self.by_hook(*minors, variable=variable) | {"granted": files.with_companions(*minors)}
        return (make or self.container)(**given | options)

    def set_toolkit(self, *, hardened=False, no_cgroups=False):
        text = f"accept-nvidia-visible-devices-envvar-when-unprivileged = {json.dumps(not hardened)}\n"
        text += f"[nvidia-container-cli]\nno-cgroups = {json.dumps(no_cgroups)}\n"
        # Start times are counted in hundredths of a second.
        time.sleep(0.02)
        files.write(self.root / TOOLKIT, text)

    def gpu_container(self, minor=0, **options):
        """Given its GPU by the hook."""
        return self.container(**self.by_hook(minor), **options)

    def pod(self, ids=None, answer=None, pod_name="trainer", **options):
        """With `ids`, the kubelet allocates them first, and the hook mounts those that are UUIDs."""
        minors = [files.UUIDS.index(each) for each in ids or () if each in files.UUIDS]
        if minors and not options.keys() & {"mounted", "devices"}:
            options = self.by_hook(*minors) | options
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

    def _run(self, work, *, dry_run=False):
        """Runs a command in this process, which saves the start-up."""

        async def run():
            engine = Engine(config.load(str(self.config)).model_copy(update={"dry_run": dry_run}))
            try:
                return await work(engine)
            finally:
                await engine.close()

        return asyncio.run(run())

    def once(self, *names, dry_run=False, trust_mounts=False):
        """The JSON of `once`, with its exit status."""
        return self._report(lambda engine: once(engine, names, trust_mounts=trust_mounts), dry_run=dry_run)

    def explain(self, name):
        return self._report(lambda engine: explain(engine, name), dry_run=True)

    def _report(self, command, *, dry_run):
        result = self._run(command, dry_run=dry_run)
        text = result.model_dump_json(indent=1)
        assert_no_crash(text, expected=self.expected_crash)
        return Report(json.loads(text), result.exit_status)

    def release(self, name, *gpus, undo=False):
        self._run(lambda engine: release(engine, name, gpus, undo=undo))

    def _incidents(self, name=None):
        return json.loads(history(config.load(str(self.config)), name).report.model_dump_json())["incidents"]

    def command(self, *arguments, patch=()):
        return [*patches.launcher(sys.executable, patch), *arguments, "--config", str(self.config)]

    def cli(self, *arguments, patch=(), **env):
        env = os.environ | {"COLUMNS": "80"} | env
        result = subprocess.run(
            self.command(*arguments, patch=patch), capture_output=True, text=True, env=env
        )
        return uncrashed(result, self.expected_crash)

    def spawn(self, *arguments, patch=(), **options):
        """A daemon that may not be ready yet. The options are those of Daemon."""
        self._daemons.append(Daemon(self.command("run", *arguments, patch=patch), self.root, **options))
        self._daemons[-1].expected_crash = self.expected_crash
        return self._daemons[-1]

    def daemon(self, *arguments, patch=()):
        return self.spawn(*arguments, patch=patch).ready()
