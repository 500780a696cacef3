"""Runs the image in a rig, under Docker, with what a rendered chart asks of a kubelet."""

from tests.rig import wait_until
from tests.support.crashes import assert_no_crash
from tests.support.metrics import Metrics

PROPAGATION = {None: "rprivate", "HostToContainer": "rslave"}
CAP_SYS_RESOURCE = 24
# A real driver shows in every /proc. The stand-in has to be mounted into the pod's.
MAKE_PROC = """
mkdir /opt/rig/proc; mount -t proc proc /opt/rig/proc
for name in devices driver; do mount --bind /run/rig/$name /opt/rig/proc/$name; done
"""


class DaemonPod(Metrics):
    """The rig must have the built packages in /packages. `cluster` is on the rig's loopback."""

    def __init__(self, rig, rendered, cluster=None, token=None):
        self._rig, self._rendered = rig, rendered
        rig.write("/run/configmap/reconciler.toml", rendered.toml.replace("0.0.0.0", "127.0.0.1"))
        rig.run("mkdir", "-p", "/var/log/pods")
        (archive,) = rig.path("/packages").glob("*.image.tar")
        self._image = rig.docker("load", "--quiet", f"--input=/packages/{archive.name}").split()[-1]
        self._options = [*self._security(), *self._mounts(), *self._environment()]
        self._options += self._service_account(cluster, token) if cluster else ["--network=none"]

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
        done = self._rig.run("docker", "exec", "daemon", "reconciler", *arguments, check=False)
        assert_no_crash(done.stderr)
        return done.stdout

    def run_another(self, *arguments):
        """The output of a command in a new pod."""
        return self._rig.docker("run", "--rm", *self._options, self._image, *arguments)

    def get(self, path, port="metrics", token=None):
        """The body, or None unless the status is one of success."""
        (number,) = (p["containerPort"] for p in self._rendered.container["ports"] if p["name"] == port)
        curl = ("curl", "--fail", f"http://127.0.0.1:{number}{path}")
        curl += ("--oauth2-bearer", token) if token else ()
        done = self._rig.run("nsenter", f"--target={self._pid}", "--net", *curl, check=False)
        return None if done.returncode else done.stdout

    def scrape(self):
        return self.get("/metrics", token=self._rendered.token)

    def log(self):
        return self._rig.sh("docker logs daemon 2>&1")

    def _environment(self):
        for variable in self._rendered.container["env"]:
            yield f"--env={variable['name']}={variable.get('value', 'rig')}"

    def _service_account(self, cluster, token):
        self._rig.write("/run/serviceaccount/ca.crt", cluster.ca_file.read_text())
        self._rig.write("/run/serviceaccount/token", token, 0o600)
        return [
            "--network=host",
            "--volume=/run/serviceaccount:/var/run/secrets/kubernetes.io/serviceaccount:ro",
            f"--env=KUBERNETES_SERVICE_HOST={cluster.address}",
            f"--env=KUBERNETES_SERVICE_PORT={cluster.port}",
        ]

    def _mounts(self):
        yield "--mount=type=bind,src=/run/configmap,dst=/etc/gpu-cgroup-reconciler,readonly"
        (token_file,) = self._rendered.secret_files()
        self._rig.write("/run/secret/token", self._rendered.token, 0o400)
        yield f"--mount=type=bind,src=/run/secret/token,dst={token_file},readonly"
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
        ]
