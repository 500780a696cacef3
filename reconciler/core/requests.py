"""What a container asked for. It grants nothing, and serves the diagnosis."""

from reconciler.core import ids
from reconciler.core.model import Container, Spec


def asked_of_hook(container: Container) -> tuple[str, ...]:
    """The ids that the hook would honour today."""
    spec, toolkit = container.spec, container.injection.toolkit
    if toolkit.accepts_mounts and spec.listed_by_mount:
        return spec.listed_by_mount
    return _in_variable(spec) if toolkit.accepts_unprivileged_env or spec.sys_admin else ()


def is_refused(container: Container) -> bool:
    """Whether it asks through the variable alone, and the toolkit is set to ignore that."""
    return bool(container.spec.hook and _in_variable(container.spec)) and not asked_of_hook(container)


def _in_variable(spec: Spec) -> tuple[str, ...]:
    is_old_image = "CUDA_VERSION" in spec.env and "NVIDIA_REQUIRE_CUDA" not in spec.env
    listed = ids.split(spec.env.get("NVIDIA_VISIBLE_DEVICES", ids.ALL if is_old_image else ""))
    return () if ids.VOID in listed else listed
