"""What the figures were taken on."""

import os
import platform
import re
import subprocess
from pathlib import Path

from tests.rig.image import CHECKOUT

VERSIONS = {
    "Python": "python3 --version",
    "systemd": "systemctl --version",
    "Docker": "dockerd --version",
    "runc": "runc --version",
}


def describe():
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"(?m)^model name\s*: (.*)", cpuinfo)
    cpus = f"{len(os.sched_getaffinity(0))} CPUs ({model[1] if model else platform.machine()})"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    git = ["git", "-C", CHECKOUT, "describe", "--always", "--dirty"]
    return {
        "hardware": f"{cpus}, {memory:.0f} GiB" + (", virtual" if " hypervisor" in cpuinfo else ""),
        "load before": f"{os.getloadavg()[0]:.2f}",
        "kernel": platform.release(),
        "commit": subprocess.run(git, capture_output=True, text=True).stdout.strip() or "unknown",
    }


def versions(rig):
    found = {name: re.search(r"\d[\w.~-]*", rig.sh(command))[0] for name, command in VERSIONS.items()}
    if rig.version == 1:
        del found["systemd"]  # it does not run there
    return ", ".join(f"{name} {version}" for name, version in found.items())
