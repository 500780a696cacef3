"""What a container asked for. A request grants nothing: it only helps to explain a missing GPU."""

from reconciler.core import ids
from reconciler.core.model import Container, Spec

# Swarm names each generic resource that it reserved for a task in a variable that starts with this.
SWARM_PREFIX = "DOCKER_RESOURCE_"


def asked_of_hook(container: Container) -> tuple[str, ...]:
    """The ids that the hook would honour today."""
    spec, toolkit = container.spec, container.injection.toolkit
    if toolkit.accepts_mounts and spec.listed_by_mount:
        return spec.listed_by_mount
    return _in_variable(spec) if toolkit.accepts_unprivileged_env or spec.sys_admin else ()


def is_refused(container: Container) -> bool:
    """Whether the container asks only through NVIDIA_VISIBLE_DEVICES, which the toolkit is set to ignore."""
    return bool(container.spec.hook and _in_variable(container.spec)) and not asked_of_hook(container)


def has_swarm_reservation(spec: Spec) -> bool:
    """The operator chooses the resource's name, so only the ids show that it is a GPU."""
    reserved = (ids.split(value) for name, value in spec.env.items() if name.startswith(SWARM_PREFIX))
    return any(ids.is_nvidia(device_id) for listed in reserved for device_id in listed)


def _in_variable(spec: Spec) -> tuple[str, ...]:
    is_old_image = "CUDA_VERSION" in spec.env and "NVIDIA_REQUIRE_CUDA" not in spec.env
    listed = ids.split(spec.env.get("NVIDIA_VISIBLE_DEVICES", ids.ALL if is_old_image else ""))
    return () if ids.VOID in listed else listed
