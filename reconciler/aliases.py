"""The first release's Python names, and where each one is now.

`reconciler/__init__.py` installs the import hook below. A module that only moved is the same module
under both names. A function or class whose arguments changed has a thin adapter in `released/`.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

PACKAGES = ("follow", "nvidia", "watch")

MODULES = {
    "audit": "commands.audit",
    "cgroup.devicelist": "core.devicelist",
    "cgroup.goal": "core.goal",
    "devices": "core.devices",
    "drift": "core.drift",
    "engine": "released.engine",
    "enquiries": "reconcile.enquiries",
    "entitlement": "released.entitlement",
    "errors": "base.errors",
    "expected": "reconcile.expected",
    "findings": "core.findings",
    "follow.docker": "daemon.docker",
    "follow.driver": "daemon.driver",
    "follow.units": "daemon.units",
    "follow.waiting": "daemon.waiting",
    "host": "released.engine",
    "keeper": "released.daemon",
    "model": "released.model",
    "nvidia.hostnodes": "sources.nvidia.hostnodes",
    "nvidia.ids": "core.ids",
    "nvidia.inventory": "core.inventory",
    "nvidia.isolation": "sources.nvidia.isolation",
    "nvidia.nodes": "core.nodes",
    "nvidia.nvml": "sources.nvidia.nvml",
    "nvidia.nvml_child": "sources.nvidia.nvml_child",
    "nvidia.procfs": "sources.nvidia.procfs",
    "nvidia.toolkit": "sources.nvidia.toolkit",
    "output.http": "daemon.http",
    "output.text": "base.text",
    "prevent": "reconcile.prevent",
    "registry": "released.containers",
    "repair": "reconcile.repair",
    "sources.child": "base.child",
    "sources.files": "base.files",
    "systemd.policy": "core.policy",
    "tracked": "released.containers",
    "watch.cgroups": "triggers.cgroups",
    "watch.files": "triggers.files",
    "watch.pacing": "triggers.pacing",
    "watch.scheduler": "released.daemon",
    "watch.turns": "commands.writers",
    "watch.uevents": "triggers.uevents",
}

# For each current module, the released names that have left it, and their new "module:name".
NAMES: dict[str, dict[str, str]] = {
    "cgroup.ledger": {"log": "base.health:log"},
    "commands.lookalikes": {"unhooked": "released.output:unhooked"},
    "commands.writers": {"Turns": "commands.writers:WriterWait"},
    "core.goal": {
        "Layer": "cgroup.filter:Layer",
        "Step": "released.containers:Step",
        "View": "core.actual:View",
    },
    "daemon": {"Daemon": "daemon.process:Daemon", "log": "daemon.process:log"},
    "daemon.waiting": {"Backlog": "released.daemon:Backlog", "Bell": "released.daemon:Bell"},
    "output.journal": {"Journal": "released.output:Journal"},
    "output.logs": {"about": "released.output:about"},
    "output.metrics": {
        "DaemonMetrics": "released.output:DaemonMetrics",
        "gauges": "released.output:gauges",
        "textfile": "released.output:textfile",
    },
    "output.report": {"build": "released.output:build"},
    "reconcile.enquiries": {
        "ask_docker": "released.engine:ask_docker",
        "ask_nvml": "released.engine:ask_nvml",
    },
    "reconcile.expected": {
        "files_matter": "released.containers:files_matter",
        "update": "released.containers:update",
    },
    "reconcile.repair": {"record": "released.containers:record"},
    "released.containers": {
        "SETUP_TIME": "reconcile.registry:SETUP_TIME",
        "START_WAIT": "reconcile.registry:START_WAIT",
    },
    "released.daemon": {
        "BLIND_INTERVAL": "daemon.keeper:BLIND_INTERVAL",
        "SETTLE": "daemon.scheduler:SETTLE",
        "SLICE": "daemon.waiting:SLICE",
        "START_POLL": "daemon.scheduler:START_POLL",
        "SWEEP_GAP": "daemon.keeper:SWEEP_GAP",
        "THOROUGH": "daemon.keeper:THOROUGH",
    },
    "released.engine": {"RUNC_VERSION_LIFE": "sources.versions:RUNC_VERSION_LIFE", "log": "base.health:log"},
    "sources.nvidia.procfs": {"read_inventory": "released.engine:read_inventory"},
}

_PREFIX = "reconciler."


def _look_up(module: str, name: str) -> object:
    if name not in NAMES[module]:
        raise AttributeError(f"module '{_PREFIX}{module}' has no attribute '{name}'")
    place, _, attribute = NAMES[module][name].partition(":")
    return getattr(import_module(_PREFIX + place), attribute)


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = partial(_look_up, self.name.removeprefix(_PREFIX))


class _Moved(SourceFileLoader):
    """Imports a module under its old name. Python returns whatever a loader leaves in `sys.modules`."""

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            sys.modules[self.name] = import_module(_PREFIX + self.path)


class Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        short = name.removeprefix(_PREFIX)
        if short in MODULES or short in PACKAGES:
            return ModuleSpec(name, _Moved(name, MODULES.get(short, "")), is_package=short in PACKAGES)
        spec = PathFinder.find_spec(name, path) if short in NAMES else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _WithOldNames(name, spec.loader.path)
        return spec
