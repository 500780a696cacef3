"""The kinds of container. What each is given follows from how it was started, never from the daemon."""

from dataclasses import dataclass

from tests.rig import CONTROL, NVIDIA_DEVICES, Container, Pod, devices_of
from tests.rig.standins.driver import MIG_MONITOR
from tests.support.container import KMSG, NULL

# Beside NVIDIA's usual nodes: a minor that no GPU has, a MIG capability, and two devices of other drivers.
PROBED = frozenset({*NVIDIA_DEVICES, "195:7", MIG_MONITOR, KMSG, NULL})


@dataclass(eq=False)
class Workload:
    container: Container
    given: set
    pod: Pod | None = None
    in_docker: bool = True
    is_prevented: bool = False
    # What happened before a daemon had written its record.
    lost_unrecorded: bool = False
    config_changed_unrecorded: bool = False

    @property
    def forbidden(self):
        return PROBED - self.given - {NULL}


def _uuids(gpus):
    return ",".join(gpu.uuid for gpu in gpus)


def _pod(node, gpus):
    pod = Pod(node.new_name("pod"), tuple(gpus))
    node.allocate(pod)
    return pod


def gpus_by_uuid(node, gpus):
    container = node.rig.docker.run(f'--gpus="device={_uuids(gpus)}"', name=node.new_name("uuid"))
    return Workload(container, devices_of(*gpus))


def gpus_by_index(node, gpus):
    indices = ",".join(str(gpu.index) for gpu in gpus)
    container = node.rig.docker.run(f'--gpus="device={indices}"', name=node.new_name("index"))
    return Workload(container, devices_of(*gpus))


def variable(node, gpus):
    options = "--runtime=nvidia", f"--env=NVIDIA_VISIBLE_DEVICES={_uuids(gpus)}"
    container = node.rig.docker.run(*options, name=node.new_name("variable"))
    return Workload(container, devices_of(*gpus))


def utility_only(node, gpus):
    """The hook gives it no uvm."""
    options = f"--env=NVIDIA_VISIBLE_DEVICES={_uuids(gpus)}", "--env=NVIDIA_DRIVER_CAPABILITIES=utility"
    container = node.rig.docker.run("--runtime=nvidia", *options, name=node.new_name("utility"))
    return Workload(container, {CONTROL, *(gpu.number for gpu in gpus)})


def cri_pod(node, gpus):
    pod = _pod(node, gpus)
    return Workload(node.rig.kubelet.run_cri(pod), devices_of(*gpus), pod, in_docker=False)


def dockershim_pod(node, gpus):
    pod = _pod(node, gpus)
    return Workload(node.rig.kubelet.run_dockershim(pod), devices_of(*gpus), pod)


def pod_without_gpu(node, _gpus):
    pod = Pod(node.new_name("pod"))
    return Workload(node.rig.kubelet.run_cri(pod), set(), pod, in_docker=False)


def plain(node, _gpus):
    return Workload(node.rig.docker.run(name=node.new_name("plain")), set())


def bind_mount(node, gpus):
    """It has the nodes and the variable, but no hook ran, so it was given nothing."""
    options = [f"--volume={path}:{path}:ro" for path in ("/dev/nvidiactl", *(gpu.path for gpu in gpus))]
    options.append(f"--env=NVIDIA_VISIBLE_DEVICES={_uuids(gpus)}")
    return Workload(node.rig.docker.run(*options, name=node.new_name("bind")), set())


KINDS = (
    gpus_by_uuid,
    gpus_by_index,
    variable,
    utility_only,
    cri_pod,
    dockershim_pod,
    pod_without_gpu,
    plain,
    bind_mount,
)
LONG_LIVED = (gpus_by_index, variable, cri_pod, dockershim_pod, bind_mount)
