"""Docker and Podman on a node, and the files that tell them of NVIDIA's toolkit."""

import json
import secrets

HOOK = "/usr/bin/nvidia-container-runtime-hook"
RUNTIME = "/usr/bin/nvidia-container-runtime"
HOOKS = "/usr/share/containers/oci/hooks.d"
COMPANIONS = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")


def configure_docker(node, settings):
    no_network = {"bridge": "none", "iptables": False, "ip-forward": False, "ip-masq": False}
    node.write("/etc/docker/daemon.json", json.dumps(no_network | settings))


def cgroup_driver(name):
    """Docker's setting for it."""
    return {"exec-opts": [f"native.cgroupdriver={name}"]}


def install_hook(node, folder=HOOKS):
    """For Podman."""
    hook = {"path": HOOK, "args": [HOOK, "prestart"]}
    definition = {"version": "1.0.0", "hook": hook, "when": {"always": True}, "stages": ["prestart"]}
    node.write(f"{folder}/oci-nvidia-hook.json", json.dumps(definition))


def cdi_spec(devices, shared):
    """`devices` maps each name to its nodes. The spec has those alone, with no libraries and no hooks."""

    def edits(paths):
        return {"deviceNodes": [{"path": path} for path in paths]}

    spec = {
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": [{"name": name, "containerEdits": edits(paths)} for name, paths in devices.items()],
        "containerEdits": {"env": ["NVIDIA_VISIBLE_DEVICES=void"], **edits(shared)},
    }
    return json.dumps(spec)


class Engine:
    """A subclass has `command` and the `options` of every container, and gives these:

    workload(name)    what follows the options of `run`
    container(name)   the running container
    """

    prefix = ()  # of each command line

    def __init__(self, node):
        self.node = node

    def __call__(self, *arguments, **options):
        """The output of its command."""
        return self.node.output(*self.prefix, self.command, *arguments, **options)

    def run(self, *options, name=None):
        name = name or f"c-{secrets.token_hex(4)}"
        self("run", "--detach", f"--name={name}", *self.options, *options, *self.workload(name))
        return self.container(name)

    def inspect(self, name):
        """Its id, and the PID of its first process."""
        return self("inspect", "--format={{.Id}} {{.State.Pid}}", name).split()
