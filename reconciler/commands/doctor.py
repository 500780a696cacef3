"""`reconciler doctor`: what this node runs, whether repairs can work on it, and the permanent fix."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import suppress
from math import inf

from reconciler.base.errors import UnreadableError, reason
from reconciler.cgroup import bpf, hierarchy
from reconciler.cgroup.directory import Directory
from reconciler.cgroup.program import DENY_ALL
from reconciler.commands import closeddevices, lookalikes, otherdevices, unmatched
from reconciler.commands.advice import Advisor
from reconciler.commands.audit import audit
from reconciler.commands.cure import lasting_cure
from reconciler.core.findings import Code, Finding
from reconciler.core.policy import NUMERIC_ENTRIES
from reconciler.output import report
from reconciler.reconcile import enquiries
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.prevent import Preventer
from reconciler.reconcile.tracked import Tracked
from reconciler.sources import versions
from reconciler.sources.host import Host

_PROGRAMS = ("crun", "containerd", "crio", "podman", "nvidia-ctk")
_NOT_RUNNING = "not running"


async def doctor(engine: Engine) -> report.Report:
    await audit(engine)
    host = engine.host
    blockers = list(_blockers(host))
    findings = [*blockers, *await lookalikes.on_node(host)]
    # The snapshot comes first, so that a source that fails in the extra checks does not change the exit
    # status.
    snapshot = engine.snapshot()
    findings += await lookalikes.in_containers(host, snapshot.containers)
    findings += await closeddevices.find(engine, engine.registry)
    findings += await otherdevices.at_risk(engine)
    if host.config.exclude or host.config.cgroups:
        has_names = bool(host.config.exclude) and await _name_all(engine)
        findings += unmatched.patterns(host.config, engine.registry.states(), has_names=has_names)
    result = report.from_snapshot(snapshot, findings, fit=Advisor(host, snapshot.containers).fit)

    systemd, prevention = await _systemd(engine)
    runtimes = await _runtimes(host)
    driver = lookalikes.driver_version(host.config.paths) or "loaded"
    at_risk = sum(bool(container.at_risk) for container in result.containers)
    cgroup_driver = _cgroup_driver(engine)
    uses_systemd = systemd != _NOT_RUNNING and cgroup_driver != "cgroupfs"
    version = int(systemd) if systemd.isdecimal() else inf
    result.node = {
        "kernel": os.uname().release,
        "cgroup_mode": hierarchy.mode(host.hierarchies),
        "cgroup_driver": cgroup_driver,
        "systemd": systemd,
        "runtimes": ", ".join(f"{name} {version}" for name, version in runtimes.items()) or "none found",
        "nvidia_driver": f"{driver}, {len(host.inventory.gpus)} GPUs"
        if host.inventory.loaded
        else "not loaded",
        "repair": f"cannot work: {blockers[0].message}" if blockers else "can work",
        "prevention": prevention,
        "at_risk": f"{at_risk} of {len(result.containers)} GPU containers",
        "lasting_cure": lasting_cure(host, snapshot.containers, runtimes, version if uses_systemd else None),
    }
    return result


async def _name_all(engine: Engine) -> bool:
    """Gets names from Docker for the containers that the audit skipped. Returns whether all now have one."""

    def unnamed() -> list[Tracked]:
        return [t for t in engine.registry if enquiries.wants_docker(engine, t, regardless=True)]

    if not engine.host.docker.health.is_down:
        await enquiries.inspect_all(engine, unnamed())
    return not unnamed()


def _blockers(host: Host) -> Iterator[Finding]:
    """Finds what would make a repair fail, without attaching or writing anything."""
    for each in host.hierarchies:
        if os.statvfs(each.root).f_flag & os.ST_RDONLY:
            yield Code.CANNOT_REPAIR(
                f"{each.root} is mounted read-only", "Mount the host's cgroup file system read-write."
            )
        if each.version == 1:
            continue
        root = Directory.open("/", each.root + "/")
        try:
            bpf.query(root.fd)
            with bpf.loaded(DENY_ALL, "") as program:
                is_intact = False
                with suppress(PermissionError):
                    is_intact = bpf.info(program).code == DENY_ALL
            if (
                not is_intact
                or lookalikes.small_file(f"{host.config.paths.proc}/sys/net/core/bpf_jit_harden") == "2"
            ):
                yield Code.HARDENED_BPF(
                    "BPF hardening is on, so the kernel does not let the reconciler read device programs"
                )
        except OSError as error:
            yield Code.CANNOT_REPAIR(f"bpf(2) fails: {reason(error)}")
        finally:
            root.close()


async def _systemd(engine: Engine) -> tuple[str, str]:
    """Returns systemd's version, and a text that says whether prevention can work."""
    preventer = Preventer(engine)
    if not preventer.has_systemd:
        return _NOT_RUNNING, "not needed: prevention applies only to systemd, which is not running"
    try:
        version = await preventer.systemd.version()
    except UnreadableError as error:
        return "unknown", f"cannot work: {error}"
    finally:
        preventer.systemd.close()
    notes = ["can work"]
    if not engine.host.config.prevent:
        notes.append("prevention is off in the config")
    if version < NUMERIC_ENTRIES:
        notes.append("each device needs a node in the host's /dev")
    if engine.host.hierarchies[0].version == 1:
        notes.append(
            "on cgroup v1, systemd still denies all devices for a moment each time it rewrites the rules"
        )
    return str(version), "; ".join(notes)


async def _runtimes(host: Host) -> dict[str, str]:
    found: dict[str, str | None] = {}
    if host.docker_runs:
        with suppress(UnreadableError):
            found["docker"] = (await host.docker.versions()).get("Engine")
    found["runc"] = await host.runc_version(docker="docker" in found)
    answers = await asyncio.gather(*(versions.of(name, host.config.source_timeout) for name in _PROGRAMS))
    found |= zip(_PROGRAMS, answers, strict=True)
    return {name: version for name, version in found.items() if version}


def _cgroup_driver(engine: Engine) -> str:
    cgroups = [tracked.site.cgroup for tracked in engine.registry if tracked.site.id]
    drivers = {"systemd" if cgroup.endswith(".scope") else "cgroupfs" for cgroup in cgroups}
    return " and ".join(sorted(drivers)) or "unknown: no OCI container is running"
