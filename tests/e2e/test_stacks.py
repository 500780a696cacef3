"""Podman, plain containerd, and containers that make cgroups of their own."""

import pytest

from tests.rig import GPUS, Container, devices_of, paused
from tests.support.engines import RUNTIME

from . import steps
from .steps import repair_once, see_daemon_repair, start_daemon, wait_for_access, wipe

pytestmark = pytest.mark.kernel

VARIABLE = f"--env=NVIDIA_VISIBLE_DEVICES={GPUS[1].uuid}"
DEVICES = devices_of(GPUS[1])


@pytest.mark.parametrize("version", [2, 1], ids=["v2", "v1"])
def test_podman_with_the_oci_hook(boot, version):
    rig = boot(version)
    daemon = start_daemon(rig)
    container = rig.podman.run(VARIABLE)
    without_gpu = rig.podman.run()
    assert container.allowed() == DEVICES
    see_daemon_repair(rig, daemon, container, DEVICES)

    (entry,) = rig.reconciler.audit().containers
    assert (entry["id"], entry["state"], entry["runtime"]) == (container.id, "ok", "podman")
    assert entry["evidence"].startswith("hook")
    assert without_gpu.allowed() == set()


def test_podman_is_protected_unless_its_annotation_opts_out(rig):
    container = rig.podman.run(VARIABLE)
    ignored = rig.podman.run(VARIABLE, "--annotation=gpu-cgroup-reconciler/ignore=true")
    assert rig.reconciler.once().of(ignored)["state"] == "ignored"
    steps.reload(rig)
    assert (container.allowed(), ignored.allowed()) == (DEVICES, set())


def test_containerd_outside_kubernetes(any_rig):
    rig = any_rig
    daemon = start_daemon(rig)
    id = "cd" * 32
    scope = ["--runc-systemd-cgroup", f"--cgroup=system.slice:nerdctl:{id}"] if rig.version == 2 else []
    container = rig.containerd.run(f"--runc-binary={RUNTIME}", VARIABLE, *scope, id=id, namespace="default")
    assert container.allowed() == DEVICES
    see_daemon_repair(rig, daemon, container, DEVICES)


def test_a_container_that_moved_into_cgroups_of_its_own(any_rig):
    rig = any_rig
    container = rig.docker.run(f"--gpus=device={GPUS[1].uuid}")
    # As an init system does, it leaves the container's own cgroup empty.
    container.close()
    init, worker = container.child_cgroup("init.scope"), container.child_cgroup("jobs/worker")
    rig.sh(f"echo {container.pid} >{container.directory}/init.scope/cgroup.procs")
    assert init.allowed() == worker.allowed() == DEVICES
    trigger = steps.reload if rig.version == 2 else steps.docker_update
    if rig.version == 1:
        repair_once(rig)  # a loss erases what a child had

    trigger(rig, container)
    assert init.allowed() == worker.allowed() == set()
    (entry,) = repair_once(rig).containers
    assert (entry["cgroup"], entry["state"]) == (container.cgroup, "repaired")
    assert init.allowed() == worker.allowed() == DEVICES

    with paused(start_daemon(rig)):
        trigger(rig, container)
        assert init.allowed() == worker.allowed() == set()
    wait_for_access(init, DEVICES)
    wait_for_access(worker, DEVICES)


def test_a_paused_container_is_repaired_for_when_it_resumes(rig_v1):
    container = rig_v1.docker.run(f"--gpus=device={GPUS[1].uuid}")
    wipe(rig_v1, container)
    rig_v1.docker("pause", container.id)
    assert repair_once(rig_v1).of(container)["state"] == "repaired"
    rig_v1.docker("unpause", container.id)
    assert container.allowed() == DEVICES


def test_a_configured_service_is_repaired_but_its_unit_is_left(rig):
    rig.run("systemd-run", "--unit=inference", "--property=DevicePolicy=closed", "sleep", "infinity")
    pid = rig.systemctl("show", "inference", "--property=MainPID", "--value")
    service = Container(rig, "inference", "inference", pid, ("systemctl", "stop", "inference"))
    rig.containers.append(service)
    assert service.allowed() == set()

    rig.reconciler.configure(f'[[cgroups]]\nmatch = "{service.cgroup}"\ngpus = ["{GPUS[1].uuid}"]')
    rig.reconciler.start()
    for _ in range(2):
        wait_for_access(service, devices_of(GPUS[1]))
        steps.reload(rig)
    wait_for_access(service, devices_of(GPUS[1]))
    report = rig.reconciler.audit()
    assert [entry["at_risk"] for entry in report.containers] == [True]
    assert "not-prevented" in report.codes()
    assert "195:" not in rig.systemctl("show", "inference", "--property=DeviceAllow")
