"""Pods' cgroups on v1, as runc's cgroupfs driver makes them, in the two hierarchies that a repair meets."""

import os
from pathlib import Path

HIERARCHIES = ("devices", "freezer")


def cgroups_path(parent, id):
    return f"{parent}/{id}"


def directory(container, hierarchy="devices"):
    return f"/sys/fs/cgroup/{hierarchy}{cgroups_path(container.parent, container.id)}"


def place(containers, devices):
    rules = [*(f"c {major}:{minor} rwm" for major, minor in devices), "c 136:* rwm", "c *:* m", "b *:* m"]
    for container in containers:
        for hierarchy in HIERARCHIES:
            os.makedirs(directory(container, hierarchy))
            Path(directory(container, hierarchy), "cgroup.procs").write_text(str(container.pid))
        Path(directory(container), "devices.deny").write_text("a")
        for rule in rules:
            Path(directory(container), "devices.allow").write_text(rule)


def remove(containers):
    for container in containers:
        for hierarchy in HIERARCHIES:
            os.rmdir(path := directory(container, hierarchy))
            os.rmdir(os.path.dirname(path))
