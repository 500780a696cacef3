"""Pods' cgroups on v2, as runc's systemd driver makes them: a scope in a slice of its own."""

import os
import time

from dbus_fast import Variant

from . import systemd

PARENT = "/sys/fs/cgroup/kubepods.slice/kubepods-burstable.slice"


def cgroups_path(parent, id):
    return f"{parent}:cri-containerd:{id}"


def directory(container):
    return f"{PARENT}/{container.parent}/{_unit(container)}"


def place(containers, devices):
    scopes = [_scope(container, devices) for container in containers]
    systemd.call_each("StartTransientUnit", "ssa(sv)a(sa(sv))", scopes)
    for container in containers:
        _wait_for(lambda container=container: _has_moved(container), _unit(container))


def remove(containers):
    systemd.call_each("StopUnit", "ss", [[container.parent, "replace"] for container in containers])
    for container in containers:
        _wait_for(lambda name=container.parent: not os.path.exists(f"{PARENT}/{name}"), "a slice to go")


def _unit(container):
    return f"cri-containerd-{container.id}.scope"


def _has_moved(container):
    with open(f"/proc/{container.pid}/cgroup") as file:
        return _unit(container) in file.read()


def _scope(container, devices):
    allowed = [[f"/dev/char/{major}:{minor}", "rwm"] for major, minor in devices]
    properties = {
        "Slice": Variant("s", container.parent),
        "PIDs": Variant("au", [container.pid]),
        "Delegate": Variant("b", True),
        "DefaultDependencies": Variant("b", False),
        "DevicePolicy": Variant("s", "strict"),
        "DeviceAllow": Variant("a(ss)", [*allowed, ["char-pts", "rwm"], ["char-*", "m"], ["block-*", "m"]]),
    }
    return [_unit(container), "fail", [list(pair) for pair in properties.items()], []]


def _wait_for(condition, what):
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited 30 s for {what}")
        time.sleep(0.002)
