"""The Containerfile's image, run by Docker with what daemonset.yaml asks for, repairs a neighbour."""

import json
from pathlib import Path

import pytest
import yaml

from tests.rig import GPUS, Pod, Rig, Unsupported, devices_of, wait_until
from tests.support.metrics import Metrics

from .support import HISTORY, KUBERNETES

pytestmark = pytest.mark.kernel

POD = yaml.safe_load((KUBERNETES / "daemonset.yaml").read_text())["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
PROPAGATION = {None: "rprivate", "HostToContainer": "rslave"}
CAP_SYS_RESOURCE = 24


@pytest.fixture(scope="module")
def image(source, wheelhouse, tmp_path_factory):
    """A folder with the image as image.tar. No registry is needed: the base is made from the rig's root."""
    folder = tmp_path_factory.mktemp("image")
    try:
        rig = Rig(product=False, share={source: "/clone", wheelhouse: "/wheels", folder: "/image"})
    except Unsupported as reason:
        pytest.skip(str(reason))
    with rig:
        docker = rig.docker
        rig.sh(Path(__file__).with_name("base-image.sh").read_text())
        options = ("--network=none", "--build-arg=BASE=base", "--file=/clone/deploy/Containerfile")
        docker("build", *options, f"--tag={CONTAINER['image']}", "/clone")
        docker("save", "--output=/image/image.tar", CONTAINER["image"])
    return folder


def mount_options(rig):
    volumes = {volume["name"]: volume for volume in POD["volumes"]}
    for mount in CONTAINER["volumeMounts"]:
        host = volumes[mount["name"]].get("hostPath", {"path": "/run/configmap", "type": "Directory"})
        if host["type"] == "DirectoryOrCreate":
            rig.run("mkdir", "-p", "-m", "755", host["path"])
        propagation = PROPAGATION[mount.get("mountPropagation")]
        yield (
            f"--mount=type=bind,src={host['path']},dst={mount['mountPath']},"
            f"readonly={mount.get('readOnly', False)},bind-propagation={propagation}"
        )


def security_options(rig):
    context = CONTAINER["securityContext"]
    # Docker's default profile is what RuntimeDefault means.
    assert context["seccompProfile"] == {"type": "RuntimeDefault"}
    capabilities = set(context["capabilities"]["add"])
    bounding_set = int(rig.sh("sed -n 's/^CapBnd:.//p' /proc/self/status"), 16)
    if not bounding_set >> CAP_SYS_RESOURCE & 1:
        capabilities.discard("SYS_RESOURCE")
    return [
        f"--user={context['runAsUser']}",
        f"--privileged={context['privileged']}",
        f"--read-only={context['readOnlyRootFilesystem']}",
        f"--security-opt=no-new-privileges={not context['allowPrivilegeEscalation']}",
        f"--security-opt=apparmor={context['appArmorProfile']['type'].lower()}",
        *(f"--cap-drop={name}" for name in context["capabilities"]["drop"]),
        *(f"--cap-add={name}" for name in capabilities),
        *(["--pid=host"] if POD.get("hostPID") else []),
        # With no network but its own loopback, the config's 0.0.0.0 is loopback too.
        "--network=host" if POD.get("hostNetwork") else "--network=none",
    ]


class Daemon(Metrics):
    def __init__(self, rig):
        self._rig = rig
        rig.write("/run/configmap/reconciler.toml", (KUBERNETES / "reconciler.toml").read_text())
        rig.docker("load", "--input=/image/image.tar")
        entrypoint = json.loads(
            rig.docker("inspect", "--format={{json .Config.Entrypoint}}", CONTAINER["image"])
        )
        # A real driver shows in every /proc. The stand-in has to be mounted into this one before the start.
        wait = 'until [ -d /proc/driver/nvidia ]; do sleep 0.05; done; exec "$@"'
        options = (
            "--detach",
            "--name=daemon",
            "--entrypoint=sh",
            *security_options(rig),
            *mount_options(rig),
        )
        rig.docker("run", *options, CONTAINER["image"], "-c", wait, "sh", *entrypoint, *CONTAINER["args"])
        self._enter = ("nsenter", "--target", rig.docker("inspect", "--format={{.State.Pid}}", "daemon"))
        for name in ("devices", "driver"):
            rig.run(*self._enter, "--mount", "mount", "--bind", f"/host/run/rig/{name}", f"/proc/{name}")

    def get(self, path, port="metrics"):
        """The body, or None unless the status is one of success."""
        (number,) = (p["containerPort"] for p in CONTAINER["ports"] if p["name"] == port)
        url = f"http://127.0.0.1:{number}{path}"
        done = self._rig.run(*self._enter, "--net", "curl", "--fail", url, check=False)
        return None if done.returncode else done.stdout

    def scrape(self):
        return self.get("/metrics")

    def log(self):
        return self._rig.sh("docker logs daemon 2>&1")


def start(rig):
    daemon = Daemon(rig)
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        wait_until(lambda probe=probe: daemon.get(**CONTAINER[probe]["httpGet"]) is not None, daemon.log)
    return daemon


def test_on_v2_it_repairs_and_protects_its_neighbours(boot, image):
    rig = boot(product=False, share={image: "/image"})
    early, late = Pod("early", (GPUS[0],)), Pod("late", (GPUS[1],))
    rig.kubelet.allocate(early)
    damaged = rig.kubelet.run_cri(early)
    by_hook = rig.kubelet.run_cri(Pod("exporter"), f"--env=NVIDIA_VISIBLE_DEVICES={GPUS[2].uuid}")
    rig.systemctl("daemon-reload")
    assert damaged.allowed() == by_hook.allowed() == set()

    daemon = start(rig)
    wait_until(lambda: damaged.allowed() == devices_of(GPUS[0]), daemon.log)
    wait_until(lambda: by_hook.allowed() == devices_of(GPUS[2]), daemon.log)

    rig.kubelet.allocate(early, late)
    newcomer = rig.kubelet.run_cri(late)
    wait_until(lambda: f"/dev/char/{GPUS[1].number} rwm" in newcomer.unit_property("DeviceAllow"), daemon.log)

    wait_until(lambda: daemon.metric("containers_at_risk") == 0, daemon.log)

    assert "early" in rig.docker("exec", "daemon", "reconciler", "explain", "default/early")
    assert "early" in rig.docker("exec", "daemon", "reconciler", "status")
    samples = daemon.samples()
    sources = {s.labels["source"]: s.value for s in samples if s.name == "gpu_cgroup_source_up"}
    assert set(sources.values()) == {1}, sources
    limit = int(CONTAINER["resources"]["limits"]["memory"].removesuffix("Mi")) << 20
    [resident] = (s.value for s in samples if s.name == "process_resident_memory_bytes")
    assert resident < limit / 2

    rig.docker("stop", "daemon")
    assert rig.docker("inspect", "--format={{.State.ExitCode}}", "daemon") == "0"
    rig.systemctl("daemon-reload")
    assert (damaged.allowed(), newcomer.allowed()) == (devices_of(GPUS[0]), devices_of(GPUS[1]))

    rig.docker("rm", "daemon")
    next_pod = ("run", "--rm", *security_options(rig), *mount_options(rig), CONTAINER["image"])
    incidents = json.loads(rig.docker(*next_pod, "history", "--output=json"))["incidents"]
    assert {"early", "exporter"} <= {incident["pod"] for incident in incidents}
    # The kubelet makes the directory with mode 0755.
    as_nobody = ("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups")
    assert "Permission denied" in rig.run(*as_nobody, "wc", f"{HISTORY}/history.db", check=False).stderr


@pytest.mark.cgroup_v1
def test_on_v1_it_repairs_after_an_update(boot, image):
    rig = boot(1, runc="rc93", product=False, share={image: "/image"})
    pod = Pod("train", (GPUS[0],))
    rig.kubelet.allocate(pod)
    neighbour = rig.kubelet.run_dockershim(pod)
    rig.docker("update", "--cpu-shares=512", neighbour.id)
    assert neighbour.allowed() == set()

    daemon = start(rig)
    wait_until(lambda: neighbour.allowed() == devices_of(GPUS[0]), daemon.log)
    rig.docker("update", "--cpu-shares=256", neighbour.id)
    wait_until(lambda: daemon.repairs() >= 2, daemon.log)
    assert neighbour.allowed() == devices_of(GPUS[0])
