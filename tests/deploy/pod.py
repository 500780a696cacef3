"""Runs the image in a rig, under Docker, with what a rendered chart asks of a kubelet."""

from tests.rig import wait_until
from tests.support.metrics import Metrics

PROPAGATION = {None: "rprivate", "HostToContainer": "rslave"}
CAP_SYS_RESOURCE = 24
# A real driver shows in every /proc. The stand-in has to be mounted into the pod's.
MAKE_PROC = """
mkdir /opt/rig/proc; mount -t proc proc /opt/rig/proc
for name in devices driver; do mount --bind /run/rig/$name /opt/rig/proc/$name; done
"""


class DaemonPod(Metrics):
    """The rig must have the built packages in /packages. There is no API server, and no token."""

    def __init__(self, rig, rendered):
        self._rig, self._rendered = rig, rendered
        rig.write("/run/configmap/reconciler.toml", rendered.toml)
        rig.run("mkdir", "-p", "/var/log/pods")
        (archive,) = rig.path("/packages").glob("*.image.tar")
        self._image = rig.docker("load", "--quiet", f"--input=/packages/{archive.name}").split()[-1]
        self._options = [*self._security(), *self._mounts(), *self._environment()]

    def start(self):
        """Returns once every probe succeeds."""
        container = self._rendered.container
        self._rig.docker("run", "--detach", "--name=daemon", *self._options, self._image, *container["args"])
        self._pid = self._rig.docker("inspect", "--format={{.State.Pid}}", "daemon")
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            wait_until(lambda probe=probe: self.get(**container[probe]["httpGet"]) is not None, self.log)
        return self

    def delete(self):
        """Returns the exit status."""
        self._rig.docker("stop", "daemon")
        status = self._rig.docker("inspect", "--format={{.State.ExitCode}}", "daemon")
        self._rig.docker("rm", "daemon")
        return int(status)

    def exec(self, *arguments):
        """The output of a command in the running pod, whatever its exit status."""
        return self._rig.run("docker", "exec", "daemon", "reconciler", *arguments, check=False).stdout

    def run_another(self, *arguments):
        """The output of a command in a new pod."""
        return self._rig.docker("run", "--rm", *self._options, self._image, *arguments)

    def get(self, path, port="metrics"):
        """The body, or None unless the status is one of success."""
        (number,) = (p["containerPort"] for p in self._rendered.container["ports"] if p["name"] == port)
        curl = ("curl", "--fail", f"http://127.0.0.1:{number}{path}")
        done = self._rig.run("nsenter", f"--target={self._pid}", "--net", *curl, check=False)
        return None if done.returncode else done.stdout

    def scrape(self):
        return self.get("/metrics")

    def log(self):
        return self._rig.sh("docker logs daemon 2>&1")

    def _environment(self):
        for variable in self._rendered.container["env"]:
            yield f"--env={variable['name']}={variable.get('value', 'rig')}"

    def _mounts(self):
        yield "--mount=type=bind,src=/run/configmap,dst=/etc/gpu-cgroup-reconciler,readonly"
        self._rig.sh(MAKE_PROC)
        yield "--mount=type=bind,src=/opt/rig/proc,dst=/proc"
        for mount in self._rendered.host_mounts():
            if mount["type"] != "Directory":
                self._rig.run("mkdir", "-p", "-m", "755", mount["path"])
            yield (
                f"--mount=type=bind,src={mount['path']},dst={mount['mountPath']},"
                f"readonly={mount.get('readOnly', False)},"
                f"bind-propagation={PROPAGATION[mount.get('mountPropagation')]}"
            )

    def _security(self):
        pod, context = self._rendered.pod, self._rendered.container["securityContext"]
        # Docker's default profile is what RuntimeDefault means.
        assert context["seccompProfile"] == {"type": "RuntimeDefault"}
        capabilities = set(context["capabilities"]["add"])
        bounding_set = int(self._rig.sh("sed -n 's/^CapBnd:.//p' /proc/self/status"), 16)
        if not bounding_set >> CAP_SYS_RESOURCE & 1:
            capabilities.discard("SYS_RESOURCE")
        return [
            # As on a node where NVIDIA's runtime is the default.
            "--runtime=nvidia",
            f"--user={context['runAsUser']}",
            f"--privileged={context['privileged']}",
            f"--read-only={context['readOnlyRootFilesystem']}",
            f"--security-opt=no-new-privileges={not context['allowPrivilegeEscalation']}",
            f"--security-opt=apparmor={context['appArmorProfile']['type'].lower()}",
            *(f"--cap-drop={name}" for name in context["capabilities"]["drop"]),
            *(f"--cap-add={name}" for name in capabilities),
            *(["--pid=host"] if pod.get("hostPID") else []),
            # With no network but its own loopback, the config's 0.0.0.0 is loopback too.
            "--network=none",
        ]
