"""Each source of the daemon: how to break it, how that must show, and what recovery looks like."""

import json
import secrets
import subprocess
import time
import uuid
from pathlib import Path

from tests import patches
from tests.support.waiting import wait_until
from tests.workbench import files
from tests.workbench.bench import CONTAINERD, TOOLKIT
from tests.workbench.cgroup import CAPS
from tests.workbench.files import UUIDS, with_companions

from .checks import about, see_repair, troubles, wait_until_untroubled
from .peers import NONSENSE, Bus, Dockerd
from .switch import FAIL, FAULTS, GARBAGE, HANG, Switch

UNKNOWN = 'containers{state="unknown"}'


class Source:
    """The victim is a container that starts during the fault and needs the source. It has minor 1."""

    faults = FAULTS
    name = None  # in source_up

    def __init__(self, bench):
        self.bench = bench
        self.switch = Switch(bench.root)
        self.patch = self.switch.patch
        self.paths = {}
        self.fault = self.victim = None
        self.set_up()

    def set_up(self):
        pass

    def begin(self, fault):
        """Switches the fault on, and gives the daemon a reason to meet it."""
        self.fault = fault
        self.provoke()

    def see_trouble(self, daemon):
        if self.name:
            daemon.wait_for(f'source_up{{source="{self.name}"}}', 0)
        else:
            wait_until(lambda: troubles(daemon), "a source to be down, or a container to be unknown")

    def end(self):
        self.switch.off()

    def see_recovery(self, daemon):
        if self.victim:
            self.victim.wait_for(with_companions(1))
        wait_until_untroubled(daemon)
        if self.name:
            assert daemon.metric(f'source_up{{source="{self.name}"}}') == 1

    def close(self):
        self.switch.off()


class File(Source):
    def provoke(self):
        self.switch.on(self.fault, self.path)
        self.rewrite()

    def rewrite(self):
        files.write(self.path, self.path.read_bytes())

    def end(self):
        super().end()
        # Real garbage ends with a write. A hang or an I/O error ends with no sign.
        if self.fault == GARBAGE:
            self.rewrite()


class Checkpoint(File):
    name = "checkpoint"
    faults = (HANG, FAIL)  # test_faults.py has the garbage

    def set_up(self):
        self.path = self.bench.checkpoint
        self.bench.allocate()

    def provoke(self):
        self.switch.on(self.fault, self.path)
        # It would get every GPU, if the last checkpoint that could be read were believed.
        self.victim = self.bench.pod([UUIDS[1]], **self.bench.by_hook(0, 1, 2, 3, variable="all"))

    def see_trouble(self, daemon):
        super().see_trouble(daemon)
        daemon.wait_for(UNKNOWN, 1)
        assert self.victim.allowed() == set()


class Isolation(File):
    name = "isolation"

    def set_up(self):
        self.path = self.bench.root / "etc/nvidia-device-plugin/unhealthyDevices.json"
        files.write(self.path, json.dumps({"uuid": [UUIDS[3]]}))

    def see_trouble(self, daemon):
        super().see_trouble(daemon)
        assert daemon.metric("gpus_isolated") == 1


class Bundle(File):
    def provoke(self):
        id = secrets.token_hex(32)
        self.path = self.bench.root / CONTAINERD.format(id=id) / "config.json"
        self.switch.on(self.fault, self.path)
        self.victim = self.bench.gpu_container(1, id=id)

    def see_trouble(self, daemon):
        daemon.wait_for(UNKNOWN, 1)
        assert self.victim.allowed() == set()


class Toolkit(File):
    def set_up(self):
        self.path = self.bench.root / TOOLKIT
        self.bench.set_toolkit()

    def provoke(self):
        super().provoke()
        self._start_victim()

    def _start_victim(self):
        # The config must be older than the container, whose start is counted in hundredths of a second.
        time.sleep(0.03)
        self.victim = self.bench.gpu_container(1)

    def see_trouble(self, daemon):
        daemon.wait_for(UNKNOWN, 1)
        assert self.victim.allowed() == set()

    def end(self):
        super().end()
        if self.fault == GARBAGE:
            # A config that was written after a container's start says nothing about that container.
            self.victim.remove()
            self._start_victim()


class PodmanNames(File):
    STORE = "run/containers/storage/vfs-containers"

    def set_up(self):
        self.path = self.bench.root / self.STORE / "containers.json"

    def provoke(self):
        id = secrets.token_hex(32)
        self.switch.on(self.fault, self.path)
        files.write(self.path, json.dumps([{"id": id, "names": [f"after-{self.fault}"]}]))
        layout = {"name": "/machine/libpod-{id}", "bundle": self.STORE + "/{id}/userdata"}
        self.victim = self.bench.gpu_container(1, id=id, **layout)

    def see_recovery(self, daemon):
        super().see_recovery(daemon)
        daemon.wait_for(about("container_missing_devices", f"after-{self.fault}"), 0)


class GpuInformation(File):
    name = "driver"

    def set_up(self):
        self.path = self.bench.proc / f"driver/nvidia/gpus/{files.BUSES[1]}/information"

    def see_trouble(self, daemon):
        super().see_trouble(daemon)
        self.bench.gpu_container(2).wait_for(with_companions(2))

    def see_recovery(self, daemon):
        super().see_recovery(daemon)
        self.bench.gpu_container(1).wait_for(with_companions(1))


class Majors(File):
    name = "driver"
    faults = (FAIL, GARBAGE)  # the kernel's own files do not hang

    def set_up(self):
        self.path = self.bench.proc / "devices"


class ProcessStat(Source):
    faults = (FAIL, GARBAGE)

    def provoke(self):
        self.victim = self.bench.gpu_container(1)
        self.victim.wait_for(with_companions(1))
        self.switch.on(self.fault, self.bench.proc / f"{self.victim.process.pid}/stat")
        self.victim.wipe()

    def see_trouble(self, daemon):
        wait_until(
            lambda: daemon.metric(UNKNOWN) == 1 or self.victim.allowed() == with_companions(1),
            "the container to be repaired or unknown",
        )


def _greedy_pod(bench, device_id):
    """It was given every GPU and instance, so its id must be resolved to tell which is its own."""
    uid = str(uuid.uuid4())
    bench.allocate(files.entry(uid, [device_id]))
    caps = [f"nvidia-caps/nvidia-cap{minor}" for minor in files.INSTANCES]
    given = bench.by_hook(0, 1, 2, 3, variable="all", nodes=caps)
    return bench.container(f"/kubepods/pod{uid}/{{id}}", annotations=files.cri_annotations(uid, uid), **given)


def _see_its_own_instance(pod):
    pod.wait_for({f"511:{files.cap_minor(1, *place)}" for place in ((7,), (7, 1))}, CAPS)


class MigMinors(File):
    """The table never changes, so only a daemon that is starting has to read it."""

    def set_up(self):
        self.path = self.bench.proc / "driver/nvidia-caps/mig-minors"

    def provoke(self):
        super().provoke()
        self.victim = _greedy_pod(self.bench, f"MIG-{UUIDS[1]}/7/1")

    def see_recovery(self, daemon):
        super().see_recovery(daemon)
        _see_its_own_instance(self.victim)


class Nvml(Source):
    name = "nvml"
    MIG = "MIG-22222222-aaaa-5000-8000-000000000002"

    def set_up(self):
        self.paths["nvml_library"] = library = self.bench.root / "libnvidia-ml.so.1"
        here = Path(__file__).parent
        options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", f'-DSWITCH="{self.switch.path}"']
        code = [here / "nvml_faults.c", here.parent / "workbench/nvml.c"]
        subprocess.run(["gcc", *options, "-o", library, *code], check=True)

    def provoke(self):
        self.switch.on(self.fault)
        self.victim = _greedy_pod(self.bench, self.MIG)

    def see_trouble(self, daemon):
        super().see_trouble(daemon)
        daemon.wait_for(UNKNOWN, 1)
        assert self.victim.allowed() == set()

    def see_recovery(self, daemon):
        super().see_recovery(daemon)
        _see_its_own_instance(self.victim)


class RuncVersion(Source):
    SCRIPT = """#!/bin/sh
fault() {{ cut -d' ' -f1 {switch} 2>/dev/null; }}
[ -z "$(fault)" ] || : >{switch}.reached
while [ "$(fault)" = hang ]; do sleep 0.05; done
case $(fault) in
    fail) exit 1 ;;
    garbage) cat {switch}.noise ;;
    *) echo runc version 1.0.0-rc93 ;;
esac
"""

    def set_up(self):
        self._install("bin/runc", "#!/bin/sh\necho runc version 1.1.5\n")
        self.patch = patches.first_on_path(self.bench.root / "bin")

    def _install(self, name, script):
        files.write(self.bench.root / name, script)
        (self.bench.root / name).chmod(0o755)

    def provoke(self):
        # Each victim names a binary of its own, whose version the daemon cannot know yet.
        id, binary = secrets.token_hex(32), f"bin/runc-{secrets.token_hex(4)}"
        self._install(binary, self.SCRIPT.format(switch=self.switch.path))
        files.write(self.bench.root / CONTAINERD.format(id=id) / "runtime", f"/{binary}")
        self.switch.on(self.fault)
        self.victim = self.bench.healthy(1, id=id)

    def see_trouble(self, daemon):
        daemon.wait_for(about("container_missing_devices", self.victim.id[:12]), 0)
        wait_until(Path(f"{self.switch.path}.reached").exists, "the question to runc")
        assert daemon.metric(about("container_at_risk", self.victim.id[:12])) is None

    def see_recovery(self, daemon):
        daemon.wait_for(about("container_at_risk", self.victim.id[:12]), 1)
        super().see_recovery(daemon)
        see_repair(self.victim, 1)


class Peer(Source):
    faults = (*FAULTS, NONSENSE)

    def close(self):
        self.peer.close()
        super().close()


class DockerInspect(Peer):
    def set_up(self):
        self.peer = Dockerd(self.bench.root, self.switch, "inspect")

    def provoke(self):
        self.switch.on(self.fault)
        self.victim = self.bench.gpu_container(1, name="/docker/{id}", bundle=Dockerd.BUNDLE)

    def see_trouble(self, daemon):
        daemon.wait_for(UNKNOWN, 1)
        assert self.victim.allowed() == set()


class DockerEvents(Peer):
    def set_up(self):
        self.peer = Dockerd(self.bench.root, self.switch, "events")
        self.victim = self.bench.gpu_container(1, name="/docker/{id}", bundle=Dockerd.BUNDLE)

    def provoke(self):
        self.switch.on(self.fault)
        self.peer.hang_up()

    def see_trouble(self, daemon):
        # A hung stream looks like a quiet one, and an event that makes no sense may be passed over.
        if self.fault == FAIL:
            daemon.wait_for('source_up{source="docker"}', 0)
        see_repair(self.victim, 1)

    def see_recovery(self, daemon):
        self.peer.rename(self.victim.id, f"after-{self.fault}")
        daemon.wait_for(about("container_missing_devices", f"after-{self.fault}"), 0)
        super().see_recovery(daemon)


class Dbus(Peer):
    name = "systemd"

    def set_up(self):
        self.peer = Bus(self.bench.root, self.switch)

    def provoke(self):
        self.switch.on(self.fault)
        self.victim = self.bench.gpu_container(1, name="/system.slice/cri-containerd-{id}.scope")

    def see_trouble(self, daemon):
        super().see_trouble(daemon)
        see_repair(self.victim, 1)
