"""`reconciler doctor`: what this node runs, whether repairs can work on it, and the permanent fix."""

import os

from reconciler.cgroup.directory import cgroup_mode
from reconciler.commands.once import Audit
from reconciler.core.platforms import DXG, Platform
from reconciler.doctor import cdi, lookalikes, readiness
from reconciler.doctor.advice import fitted, permanent_fix
from reconciler.doctor.devices import closed_devices, others_at_risk
from reconciler.doctor.lookalikes import unmatched_patterns
from reconciler.doctor.nodefacts import (
    cgroup_driver_of,
    driver_version,
    observer_support,
    repair_blockers,
    runtime_versions,
    systemd_support,
)
from reconciler.doctor.report import CdiReport, DoctorReport
from reconciler.output import report
from reconciler.reconcile import lookups
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import TrackedContainer


async def doctor(engine: Engine) -> DoctorReport:
    # The snapshot comes first, so that a source that fails in the extra checks leaves the exit status alone.
    snapshot = await Audit(engine).run()
    host = engine.host
    blockers = list(repair_blockers(host))
    spec_findings = await cdi.stale_specs(host)
    findings = [*blockers, *await lookalikes.on_node(host), *spec_findings]
    findings += await lookalikes.in_containers(host, snapshot.containers)
    findings += await closed_devices(engine, snapshot.containers)
    findings += await others_at_risk(engine)
    if host.config.exclude or host.config.cgroups:
        has_names = bool(host.config.exclude) and await _name_all(engine)
        findings += unmatched_patterns(host.config, engine.registry.states(), has_names=has_names)
    result = report.from_snapshot(fitted(host, snapshot.with_findings(findings)))

    systemd, prevention = await systemd_support(engine)
    runtimes = await runtime_versions(host)
    driver = f"that of Windows, through {DXG}" if host.platform == Platform.WSL2 else "not loaded"
    if host.inventory.loaded:
        driver = f"{driver_version(host.config.paths) or 'loaded'}, {len(host.inventory.gpus)} GPUs"
    at_risk = sum(bool(container.at_risk) for container in result.containers)
    ready = await readiness.assess(engine, readiness.starters_on(host, snapshot.containers), spec_findings)
    for_cdi = CdiReport.of(ready)
    result.node = {
        "kernel": os.uname().release,
        "cgroup_mode": cgroup_mode(host.hierarchies),
        "cgroup_driver": cgroup_driver_of(engine),
        "systemd": systemd,
        "runtimes": ", ".join(f"{name} {version}" for name, version in runtimes.items()) or "none found",
        "nvidia_driver": driver,
        "repair": f"cannot work: {blockers[0].message}" if blockers else "can work",
        "prevention": prevention,
        "observer": observer_support(host),
        "at_risk": f"{at_risk} of {len(result.containers)} GPU containers",
        "ready_for_cdi": for_cdi.summary,
        "lasting_cure": permanent_fix(host, snapshot.containers, runtimes.get("runc", ""), ready.blockers),
    }
    return DoctorReport(**dict(result), cdi=for_cdi)


async def _name_all(engine: Engine) -> bool:
    """Gets names from Docker for the containers that the audit skipped. Returns whether all now have one."""

    def unnamed() -> list[TrackedContainer]:
        return [t for t in engine.registry if lookups.wants_docker(engine, t, regardless=True)]

    if not engine.host.docker.health.is_down:
        await lookups.inspect_all(engine, unnamed())
    return not unnamed()
