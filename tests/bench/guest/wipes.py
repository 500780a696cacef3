"""The ways in which a container loses its GPUs. Each returns whether the writer succeeded."""

import itertools
import os
import subprocess

from dbus_fast import Variant

from . import programs, systemd

SYSTEMD_RULES = [f"c {number} rwm" for number in ("1:3", "1:5", "1:7", "1:8", "1:9", "5:0", "5:2", "136:*")]
SYSTEMD_RULES += ["c *:* m", "b *:* m"]

# systemd need not act on a value that it already has.
_weights = itertools.cycle(range(100, 1097))


def daemon_reload(_target):
    systemd.call("Reload")
    return True


def set_property(target):
    unit, weight = os.path.basename(target["directory"]), Variant("t", next(_weights))
    systemd.call("SetUnitProperties", "sba(sv)", unit, True, [["CPUWeight", weight]])
    return True


def set_property_on_each(targets):
    for target in targets:
        set_property(target)
    systemd.settle()


def replay_systemd(target):
    """As systemd does on v1, it opens the file for each rule and never reads the list."""
    for name, rule in [("deny", "a"), *(("allow", rule) for rule in SYSTEMD_RULES)]:
        fd = os.open(f"{target['directory']}/devices.{name}", os.O_WRONLY)
        os.write(fd, rule.encode())
        os.close(fd)
    return True


def docker_update(target):
    command = ["docker", "update", f"--cpu-shares={next(_weights)}", target["id"]]
    return subprocess.run(command, capture_output=True).returncode == 0


def crun_update(target):
    """As crun 1.28 does for containerd: it replaces the programs through O_PATH, and then writes a limit."""
    with programs.loaded(target["runtimes_program"]) as program:
        programs.swap(target["directory"], program, os.O_PATH)
    # The rig's tree has no controllers, so another file stands in for cpu.weight.
    with open(f"{target['directory']}/cgroup.max.depth", "w") as file:
        file.write("max")
    return True


def settle(wipe):
    if wipe in (daemon_reload, set_property):
        systemd.settle()
