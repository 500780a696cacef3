#!/usr/bin/python3 -IS
"""A stand-in for nvidia-container-runtime-hook: install it under that name.

It turns the container's request into options for nvidia-container-cli, which does the work.
"""

import json
import os
import sys

sys.path.insert(0, "/opt/rig")

from standins import cli
from standins.grants import grant_v2  # noqa: F401  Tests borrow it to make a grant out of band.
from standins.request import Request, read_config
from standins.system import read


def options(request, config):
    yield f"--device={','.join(request.devices())}"
    yield f"--imex-channel={','.join(request.imex_channels())}"
    yield from (f"--{capability}" for capability in request.capabilities())
    if config.get("nvidia-container-cli", {}).get("no-cgroups"):
        yield "--no-cgroups"
    for role in ("config", "monitor"):
        if value := request.env.get(f"NVIDIA_MIG_{role.upper()}_DEVICES"):
            if not request.privileged:
                sys.exit(f"MIG {role} is only for a container with CAP_SYS_ADMIN")
            yield f"--mig-{role}={value}"


def main():
    if sys.argv[-1] in ("poststart", "poststop"):
        return
    state, config = json.load(sys.stdin), read_config()
    spec = json.loads(read(os.path.join(state["bundle"], "config.json")))
    request = Request(spec, config)
    if request.devices() is None:
        return
    if config.get("nvidia-container-runtime", {}).get("mode", "auto") not in ("auto", "legacy"):
        sys.exit("the hook works only in legacy mode")
    rootfs = os.path.join(state["bundle"], spec["root"]["path"])
    cli.main(["configure", *options(request, config), f"--pid={state['pid']}", rootfs])


if __name__ == "__main__":
    main()
