"""The image that packaging/build makes, in each engine. test_daemonset.py has it repair a neighbour."""

import json
import re

import pytest

import reconciler
from builder.image import SETTINGS
from builder.project import CHECKOUT, HOME, NAME, native
from tests.rig import GPUS
from tests.support import packages

TAG = f"{NAME}:{reconciler.__version__}"

PROGRAM = """
import asyncio, socket, ssl, sys, zoneinfo
from reconciler.sources import nvml
print(asyncio.run(nvml.query(nvml.installed("/host"), 30)).indices)
assert ssl.create_default_context(cafile="/etc/ssl/certs/ca-certificates.crt").get_ca_certs()
assert socket.gethostbyname("api.test") == "127.0.0.9"
zoneinfo.ZoneInfo("Europe/Berlin")
"""


@pytest.mark.kernel
def test_each_engine_runs_it_and_it_loads_the_nodes_nvml(boot):
    image = packages.artifact("image", native().name)
    rig = boot(product=False, mig=True, share={image.parent: "/packages"})
    archive, version = f"/packages/{image.name}", f"{NAME} {reconciler.__version__}"

    rig.docker("load", f"--input={archive}")
    assert rig.docker("run", "--rm", "--network=none", "--user=65534", TAG, "--version") == version
    options = (
        "--rm",
        "--network=none",
        "--read-only",
        "--volume=/:/host:ro",
        "--add-host=api.test:127.0.0.9",
    )
    python = f"--entrypoint={HOME}/python/bin/python3"
    assert GPUS[0].uuid.lower() in rig.docker(
        "run", *options, "--volume=/run/rig:/run/rig:ro", python, TAG, "-c", PROGRAM
    )

    rig.podman("load", f"--input={archive}")
    assert rig.podman("run", "--rm", *rig.podman.options, TAG, "--version") == version

    rig.run("ctr", "images", "import", "--snapshotter=native", archive)
    (name,) = rig.run("ctr", "images", "list", "--quiet").stdout.split()
    assert name.endswith(f"/{TAG}")
    ctr_run = ("ctr", "run", "--rm", "--snapshotter=native", "--cpu-shares=0", name, "one")
    assert rig.run(*ctr_run, "reconciler", "--version").stdout.strip() == version


def test_the_containerfile_sets_what_the_archive_does():
    last_stage = (CHECKOUT / "deploy/Containerfile").read_text().partition("FROM scratch\n")[2]
    lines = dict(re.findall(r"^([A-Z]+) (.*)", last_stage, re.MULTILINE))
    assert lines.pop("COPY").endswith(f"/{NAME}-rootfs /")
    assert lines == {
        "ENV": " ".join(SETTINGS["Env"]),
        "ENTRYPOINT": json.dumps(SETTINGS["Entrypoint"]),
        "CMD": json.dumps(SETTINGS["Cmd"]),
    }
