"""Whether this node can move to CDI, and what blocks it. `doctor` and the daemon's gauge both ask here.

Docker and systemd are asked through clients of our own, so that a refusal here takes no source down.
"""

import os
import re
import shutil
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from functools import partial
from itertools import chain, combinations

from reconciler.base.errors import UnreadableError
from reconciler.base.health import Health
from reconciler.base.threads import in_thread
from reconciler.core.container import Container
from reconciler.core.findings import Code, Finding
from reconciler.core.status import CdiReadiness
from reconciler.doctor import cdi, nodefacts
from reconciler.entitlement.model import is_incidental
from reconciler.prevention.policy import NUMERIC_ENTRIES
from reconciler.prevention.systemd import Systemd
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import ContainerState
from reconciler.sources import cri, runtimes
from reconciler.sources.docker import Docker
from reconciler.sources.host import Host
from reconciler.sources.unitfiles import has_systemd

KUBELET, CONFIGURED = "kubelet", "config"
# The first release of each that supports CDI. docs/fleet.md gives the same.
FIRST_WITH_CDI = {"Docker": (25, 0), "Podman": (4, 1), "containerd": (1, 7), "CRI-O": (1, 24)}

_DEVICE_NAME = re.compile(r"""\bname["']?\s*:\s*["']?([\w:.-]+)""")
_NEW_FORMAT = re.compile(r"""cdiVersion["']?\s*:\s*["']?((?!0\.[0-6]\.)[0-9.]+)""")
_TURN_ON = {
    "Docker": 'Set "features": {"cdi": true} in daemon.json, and restart Docker.',
    "containerd": "Set enable_cdi = true in the CRI plugin's config, and restart containerd.",
}


def gpu_containers(states: Iterable[ContainerState]) -> list[tuple[ContainerState, Container]]:
    return [
        (state, container)
        for state in states
        if (container := state.container) and state.entitlement.devices
        if not is_incidental(container, state.entitlement)
    ]


def starter(container: Container) -> str:
    return KUBELET if container.pod else container.runtime


def starters_on(host: Host, states: Iterable[ContainerState]) -> frozenset[str]:
    """What starts the node's GPU containers, or on an idle node what is likely to."""
    if running := gpu_containers(states):
        return frozenset(starter(container) for state, container in running if not state.cgroup.manager)
    if host.files.checkpoint.present:
        return frozenset({KUBELET})
    installed = {"docker": host.docker.is_running, "podman": shutil.which("podman")}
    return frozenset(name for name, is_there in installed.items() if is_there)


async def assess(engine: Engine, starters: Set[str], spec_findings: Sequence[Finding]) -> CdiReadiness:
    """`spec_findings` are from `cdi.stale_specs`."""
    host, starters = engine.host, starters - {CONFIGURED}
    if not cdi.has_driver(host):
        return CdiReadiness(doubt="no NVIDIA driver is loaded")
    if not starters:
        return CdiReadiness(doubt="no container engine or kubelet starts this node's GPU workloads")
    blockers = [each for each in spec_findings if each.code == Code.STALE_CDI_SPEC.code]
    doubts = [each.message for each in spec_findings if each not in blockers]
    for check in (*(_of_starter(host, name) for name in sorted(starters)), _of_links(engine, starters)):
        try:
            async for finding in check:
                blockers.append(finding)
        except UnreadableError as error:
            doubts.append(str(error))
    return CdiReadiness(tuple(dict.fromkeys(blockers)), "; ".join(dict.fromkeys(doubts)))


async def _of_starter(host: Host, name: str) -> AsyncIterator[Finding]:
    """Raises UnreadableError, also after it has yielded a blocker."""
    paths = host.config.paths
    if name == KUBELET:  # the device plugin writes its own spec, once it is told to use CDI
        answer = await cri.ask(paths, host.timeout())
        found = _of_runtime(answer.name, answer.version, answer.has_cdi_on)
    elif name == "docker":
        if not host.docker.is_running:
            raise UnreadableError("Docker is not running")
        docker = Docker(paths, Health("docker", is_logged=False), host.timeout)
        version, known = (await docker.versions()).get("Engine", ""), await docker.cdi()
        folders = tuple(map(paths.on_host, known.folders)) or paths.cdi
        specs = await in_thread(partial(cdi.cdi_specs, folders))
        is_accepted = any(device.startswith(f"{cdi.GENERATED}=") for device in known.devices)
        found = chain(
            _of_runtime("Docker", version, bool(known.folders)),
            _of_specs(specs, known.folders, is_accepted=is_accepted),
        )
    elif name == "podman":
        version = await runtimes.ask_version("podman", host.timeout()) or ""
        specs = await in_thread(partial(cdi.cdi_specs, paths.cdi))
        found = chain(_of_runtime("Podman", version, is_on=True), _of_specs(specs, (), is_accepted=False))
    else:
        raise UnreadableError(f"whether CDI works depends on the client of {name}, which is not known")
    for finding in found:
        yield finding


def _of_specs(specs: Mapping[str, str], folders: Sequence[str], *, is_accepted: bool) -> Iterator[Finding]:
    """`specs` are those that an engine reads. It may have said in which folders, and that it accepts them."""
    specs = {path: text for path, text in specs.items() if cdi.kind_of(text) == cdi.GENERATED}
    if not specs:
        hint = Code.NO_CDI_SPEC.hint.replace("/etc/cdi", folders[0] if folders else "/etc/cdi")
        yield Code.NO_CDI_SPEC(f"the engine reads no CDI spec for {cdi.GENERATED}", hint)
    # An engine drops a device that two specs in one folder describe.
    for one, other in combinations(specs, 2):
        shared = set(_DEVICE_NAME.findall(specs[one])).intersection(_DEVICE_NAME.findall(specs[other]))
        if shared and os.path.dirname(one) == os.path.dirname(other):
            yield Code.STALE_CDI_SPEC(f"{one} and {other} describe the same GPUs", "Delete the older spec.")
    for path, text in specs.items():
        if not is_accepted and (match := _NEW_FORMAT.search(text)):
            raise UnreadableError(f"{path} has cdiVersion {match[1]}, which an older engine refuses")


def _of_runtime(name: str, version: str, is_on: bool | None) -> Iterator[Finding]:
    if not (match := re.match(r"v?([0-9]+)\.([0-9]+)", version)):
        raise UnreadableError(f"the version of {name} is not known")
    if (int(match[1]), int(match[2])) < (first := FIRST_WITH_CDI[name]):
        hint = f"Upgrade {name} to {first[0]}.{first[1]} or later."
        yield Code.CDI_UNSUPPORTED(f"{name} {version} does not support CDI", hint)
    elif is_on is None:
        raise UnreadableError(f"{name} does not say whether CDI is turned on")
    elif not is_on:
        yield Code.CDI_DISABLED(f"CDI is turned off in {name} {version}", _TURN_ON[name])


async def _of_links(engine: Engine, starters: Set[str]) -> AsyncIterator[Finding]:
    """A device without a link in /dev/char is left out by an old systemd, and by some runcs."""
    host, paths = engine.host, engine.host.config.paths
    if not host.inventory.loaded or not has_systemd(paths) or nodefacts.has_char_links(host):
        return
    if nodefacts.cgroup_driver_of(engine) == "cgroupfs":
        return
    runc = await host.runtimes.runc("", is_dockers="docker" in starters)
    if runc and runtimes.runc_needs_links(runc):
        hint = f"{Code.NO_CHAR_LINKS.hint.removesuffix('.')}, or upgrade runc to 1.1.7 or later."
        yield Code.NO_CHAR_LINKS(f"runc {runc} loses a device that has no link in /dev/char", hint)
        return
    sockets = paths.dbus_socket, paths.on_host("/run/systemd/private")
    with closing(Systemd(*sockets, host.timeout(), Health("systemd", is_logged=False))) as systemd:
        if (version := await systemd.version()) < NUMERIC_ENTRIES:
            yield Code.NO_CHAR_LINKS(f"systemd {version} loses a device that has no link in /dev/char")
    if not runc and runtimes.is_runc_in_use(paths):
        raise UnreadableError(
            "runc 1.1.3 to 1.1.6 need the links that /dev/char lacks, and this node's runc cannot be asked "
            "for its version; `nvidia-ctk system create-dev-char-symlinks --create-all` makes them"
        )
