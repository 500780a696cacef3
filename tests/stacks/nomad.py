"""A Nomad agent in a rig, as both server and client, with a stand-in for NVIDIA's device plugin."""

import json
import platform

from tests.rig import image, wait_until
from tests.rig.engines import IMAGE, SLEEP
from tests.rig.sandbox import HERE
from tests.support import conda
from tests.support.images import cached, install_wheels, python_of

GRPCIO = "grpcio==1.85.1"
PROGRAM = "/opt/nomad/nomad"
PLUGINS = "/opt/nomad-plugins"

# Only the fingerprinters that read this node are on. The others ask Consul, Vault or a cloud's metadata.
CONFIG = f"""
bind_addr            = "127.0.0.1"
data_dir             = "/run/nomad"
plugin_dir           = "{PLUGINS}"
disable_update_check = true

advertise {{
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}}
consul {{
  auto_advertise   = false
  client_auto_join = false
  server_auto_join = false
}}
reporting {{
  license {{
    enabled = false
  }}
}}
client {{
  network_interface = "lo"
  cpu_total_compute = 4000
  options = {{
    "fingerprint.allowlist" = "arch,cgroup,cpu,host,memory,network,nomad,signal,storage"
    "driver.allowlist"      = "docker"
  }}
}}
plugin "nomad-device-nvidia" {{}}
"""

JOB = """
job "{name}" {{
  group "{name}" {{
    task "{name}" {{
      driver = "docker"
      config {{
        image        = "{image}:local"
        command      = "{command}"
        args         = ["{argument}"]
        network_mode = "host"
      }}
      resources {{
        {devices}
      }}
    }}
  }}
}}
"""

GPU_BY_ID = """
device "nvidia/gpu" {{
  count = {count}
  constraint {{
    attribute = "${{device.ids}}"
    operator  = "set_contains_any"
    value     = "{uuids}"
  }}
}}
"""


def shared_folders(debian):
    """For Rig(share=...): Nomad itself, and the gRPC library for the stand-in plugin."""
    python = python_of(image.root((), debian))

    def build(target):
        install_wheels(target, [GRPCIO], python, platform.machine())

    return {conda.programs("nomad"): "/opt/nomad", cached("grpcio", [python, GRPCIO], build): "/opt/grpcio"}


class Nomad:
    def __init__(self, rig):
        self._rig = rig
        # Nomad always pulls an image whose tag is `latest`.
        rig.docker("tag", IMAGE, f"{IMAGE}:local")
        rig.write(f"{PLUGINS}/nomad-device-nvidia", (HERE / "standins/nomad_plugin.py").read_text(), 0o755)
        rig.write("/etc/nomad.hcl", CONFIG)
        self.process = rig.spawn(PROGRAM, "agent", "-dev", "-config=/etc/nomad.hcl")
        wait_until(self._has_gpus, lambda: f"Nomad to offer the GPUs:\n{self.process.log[-4000:]}")

    def get(self, route):
        """An answer of its API, or None. curl starts far sooner than the `nomad` command does."""
        done = self._rig.run("curl", "--silent", "--fail", f"http://127.0.0.1:4646/v1/{route}", check=False)
        return None if done.returncode else json.loads(done.stdout)

    def _has_gpus(self):
        assert self.process.running, self.process.log
        nodes = self.get("nodes?resources=true") or ()
        return any(node["Status"] == "ready" and node["NodeResources"]["Devices"] for node in nodes)

    def submit(self, name, *gpus):
        """A job with one Docker task, which asks for these GPUs in a `device` block."""
        devices = GPU_BY_ID.format(count=len(gpus), uuids=",".join(gpu.uuid for gpu in gpus)) if gpus else ""
        job = JOB.format(name=name, image=IMAGE, command=SLEEP[0], argument=SLEEP[1], devices=devices)
        self._rig.run(PROGRAM, "job", "run", "-detach", "-", input=job)

    def container(self, name):
        """The container of a job, once it runs."""

        def running():
            allocations = self.get(f"job/{name}/allocations") or ()
            return next((each["ID"] for each in allocations if each["ClientStatus"] == "running"), None)

        allocation = wait_until(running, lambda: f"the job {name}:\n{self.process.log[-4000:]}")
        return self._rig.docker.container(f"{name}-{allocation}")
