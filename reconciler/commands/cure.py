"""Works out the permanent fix: what would let this node's containers keep their GPUs without us."""

import re
from collections.abc import Iterator, Mapping, Set

from reconciler.commands import cdi, nodefacts
from reconciler.core.inside import is_incidental
from reconciler.core.model import Container
from reconciler.core.policy import NUMERIC_ENTRIES
from reconciler.reconcile.state import ContainerState
from reconciler.sources import versions
from reconciler.sources.host import Host

_CREATE_LINKS = "nvidia-ctk system create-dev-char-symlinks --create-all"
_POD, _CONFIGURED = "pod", "config"
_ENGINES = {"docker", "podman", "containerd"}
_DOCKER_WITH_CDI, _DOCKER_WITH_CDI_ON, _PODMAN_WITH_CDI = (25, 0), (28, 2), (4, 1)


def lasting_cure(
    host: Host, states: tuple[ContainerState, ...], runtimes: Mapping[str, str], systemd: float | None
) -> str:
    """`systemd` is its version if it has, or may get, a unit for a container."""
    if not host.inventory.loaded:
        return "none needed without a GPU driver"
    kinds = {cdi.kind_of(text) for text in cdi.cdi_specs(host.config.paths).values()}
    holders = [
        (state, c)
        for state in states
        if (c := state.container) and state.entitlement.devices and not is_incidental(c, state.entitlement)
    ]
    if holders and all(state.site.manager for state, _ in holders):
        return "none needed: Slurm, LXC and systemd-nspawn declare their workloads' devices themselves"
    holders = [(state, container) for state, container in holders if not state.site.manager]
    if holders:
        starters = {_starter(c) for state, c in holders if not _has_all_in_spec(state, c)}
    elif host.files.checkpoint.present:
        starters = set() if cdi.DEVICE_PLUGIN in kinds else {_POD}
    else:
        starters = _ENGINES & runtimes.keys() or {_CONFIGURED if host.config.cgroups else "containerd"}

    steps: list[str] = []
    if not holders or any(container.runtime != _CONFIGURED for _, container in holders):
        steps += _for_runc(host, runtimes.get("runc", ""), systemd)
    if engines := starters - {_POD, _CONFIGURED}:
        steps += _for_engines(engines, runtimes, has_spec=cdi.GENERATED in kinds)
    if _POD in starters and cdi.DEVICE_PLUGIN in kinds:
        steps.append("the device plugin has a CDI spec already, so recreate the pods that do not use it")
    elif _POD in starters:
        steps.append("switch the device plugin to CDI (GPU Operator: cdi.enabled=true)")
    if _CONFIGURED in starters:
        steps.append(
            "have the program that manages each [[cgroups]] cgroup allow the GPUs, for example with "
            "DeviceAllow= in a unit"
        )
    if steps:
        return "; ".join(steps) + ". This helps only containers that are created afterwards."
    if holders:
        return "none needed: each GPU container has its devices in its OCI spec"
    return "none needed: the device plugin has a CDI spec already"


def _starter(container: Container) -> str:
    return _POD if container.pod else container.runtime


def _has_all_in_spec(state: ContainerState, container: Container) -> bool:
    return all(container.spec.allows(device.request) for device in state.entitlement.devices)


def _for_runc(host: Host, version: str, systemd: float | None) -> Iterator[str]:
    if versions.runc_rewrites_on_update(version):
        yield "upgrade runc, because this version rewrites the device rules on every update"
    if not systemd or nodefacts.has_char_links(host):
        return
    # A device without a link in /dev/char is left out by such a systemd under any runc, and by these runcs.
    if systemd < NUMERIC_ENTRIES:
        yield f"run `{_CREATE_LINKS}` at each boot, because this systemd ignores a device without such a link"
    elif versions.runc_needs_links(version):
        yield f"upgrade runc to 1.1.7 or later, or run `{_CREATE_LINKS}`"


def _for_engines(engines: Set[str], runtimes: Mapping[str, str], *, has_spec: bool) -> Iterator[str]:
    def is_before(engine: str, release: tuple[int, int]) -> bool:
        match = re.match(r"([0-9]+)\.([0-9]+)", runtimes.get(engine, ""))
        return bool(engine in engines and match and (int(match[1]), int(match[2])) < release)

    if is_before("docker", _DOCKER_WITH_CDI):
        yield "upgrade Docker to 28.2 or later, because this version lacks CDI"
    elif is_before("docker", _DOCKER_WITH_CDI_ON):
        yield "turn on features.cdi in Docker's daemon.json"
    if is_before("podman", _PODMAN_WITH_CDI):
        yield "upgrade Podman to 4.1 or later, because this version lacks CDI"
    if not has_spec:
        yield "run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"
    yield "start containers through CDI, with `--device nvidia.com/gpu=ID`"
