"""Docker containers lose their GPUs to real triggers, and get exactly those back."""

import pytest

from tests.rig import CONTROL, GPUS, MODESET, NVIDIA_DEVICES, UVM, UVM_TOOLS, devices_of, paused
from tests.support import size

from . import steps
from .steps import NULL, SPARE, repair_once, start_daemon, wait_for_access, wait_for_metric, wipe

pytestmark = pytest.mark.kernel

GPU = GPUS[0]
ONE_GPU = f"--gpus=device={GPU.uuid}"


@pytest.mark.parametrize(
    ("version", "runc", "trigger"),
    [
        pytest.param(2, "1.1.5", steps.reload, id="v2-reload"),
        pytest.param(2, "1.1.5", steps.set_property, id="v2-set-property"),
        pytest.param(2, "rc93", steps.reload, id="v2-rc93-reload"),
        pytest.param(2, "rc93", steps.docker_update, id="v2-rc93-update"),
        pytest.param(1, "rc93", steps.docker_update, id="v1-rc93-update"),
        pytest.param(1, "1.1.5", steps.replay_systemd, id="v1-systemd-writes"),
    ],
)
def test_the_daemon_repairs_on_events_alone(boot, version, runc, trigger):
    rig = boot(version, runc=runc)
    rig.docker("version")
    daemon = start_daemon(rig)
    container = rig.docker.run(ONE_GPU)
    assert container.allowed() == devices_of(GPU)
    wait_for_metric(rig, "containers", 1, state="ok")

    with paused(daemon):
        trigger(rig, container)
        assert container.allowed() == set()
    wait_for_access(container, devices_of(GPU))

    for _ in range(5):
        before = rig.reconciler.metric("repairs_total", result="repaired")
        trigger(rig, container)
        steps.wait_for_repairs(rig, before + 1)
        wait_for_access(container, devices_of(GPU))
    assert container.allowed([NULL, SPARE]) == {NULL}
    assert rig.reconciler.metric("repairs_total", result="failed") == 0

    # ENXIO comes from past the device filter: there is no real driver.
    opened = rig.run("docker", "exec", container.id, "sh", "-c", f"true <>{GPU.path}", check=False)
    assert "No such device or address" in opened.stderr


def test_every_way_of_asking_docker_for_gpus(any_rig):
    rig = any_rig
    nvidia = ("--runtime=nvidia", "--env=NVIDIA_VISIBLE_DEVICES=3")
    requests = {
        "uuid": ([f"--gpus=device={GPUS[2].uuid}"], devices_of(GPUS[2])),
        "indices": (['--gpus="device=1,3"'], devices_of(GPUS[1], GPUS[3])),
        "count": (["--gpus=2"], devices_of(GPUS[0], GPUS[1])),
        "all": (["--gpus=all"], devices_of(*GPUS)),
        "runtime": (nvidia, devices_of(GPUS[3])),
        "utility": ([*nvidia, "--env=NVIDIA_DRIVER_CAPABILITIES=utility"], {CONTROL, GPUS[3].number}),
        "display": ([*nvidia, "--env=NVIDIA_DRIVER_CAPABILITIES=all"], devices_of(GPUS[3]) | {MODESET}),
        "device": ([f"--device={GPU.path}", "--device=/dev/nvidiactl"], {CONTROL, GPU.number}),
    }
    containers = [rig.docker.run(*options, name=name) for name, (options, _) in requests.items()]
    given = {name: devices for name, (_, devices) in requests.items()}
    assert {c.name: c.allowed() for c in containers} == given

    wipe(rig, *containers)
    report = repair_once(rig)

    assert {c.name: c.allowed() for c in containers} == given
    assert {entry["name"]: set(entry["expected"]) for entry in report.containers} == given
    assert {entry["state"] for entry in report.containers} == {"repaired"}
    assert report.of(containers[0])["evidence"].startswith("runtime")
    assert report.of(containers[4])["evidence"].startswith("hook")
    assert report.status == 0


def test_a_dry_run_does_not_tell_systemd(rig):
    container = rig.docker.run(ONE_GPU)
    before = container.filter(), container.unit_property("DeviceAllow")
    assert rig.reconciler.audit().of(container)["state"] == "ok"
    start_daemon(rig, "--dry-run", prevent=True)
    wait_for_metric(rig, "containers_at_risk", 1)
    assert (container.filter(), container.unit_property("DeviceAllow")) == before
    wipe(rig, container)


def test_programs_do_not_pile_up_over_many_reloads(systemd_rig):
    rig = systemd_rig
    container = rig.docker.run(ONE_GPU)
    daemon = start_daemon(rig)
    steps.see_daemon_repair(rig, daemon, container, devices_of(GPU))
    first = container.filter()

    reloads = size(70, 200)  # a cgroup holds 64 programs
    for _ in range(reloads):
        steps.reload(rig)
        wait_for_access(container, devices_of(GPU))

    steps.wait_for_repairs(rig, reloads + 1)
    last = container.filter()
    assert last != first
    assert len(last) == len(first) == 2


def test_grant_major_opens_every_gpu_to_repaired_containers_only(any_rig):
    rig = any_rig
    container, bystander = rig.docker.run(ONE_GPU), rig.docker.run()
    wipe(rig, container)
    daemon = start_daemon(rig, grant="major")
    wait_for_access(container, NVIDIA_DEVICES)
    assert container.allowed([SPARE]) == set()
    assert bystander.allowed() == set()
    assert "every gpu" in daemon.log.lower()


def test_containers_that_opt_out_are_left_alone(rig):
    labelled = rig.docker.run(ONE_GPU, "--label=gpu-cgroup-reconciler/ignore=true")
    excluded = rig.docker.run(ONE_GPU, name="batch-7")
    served = rig.docker.run(ONE_GPU, "--label=gpu-cgroup-reconciler/ignore=false")
    wipe(rig, labelled, excluded, served)

    report = repair_once(rig, exclude=["batch-*"], prevent=True)

    assert report.status == 0
    assert served.allowed() == devices_of(GPU)
    for container in (labelled, excluded):
        assert report.of(container)["state"] == "ignored"
        assert container.allowed() == set()
        assert not steps.listed_devices(container) & NVIDIA_DEVICES


def test_an_opt_out_holds_for_a_container_that_starts_under_the_daemon(rig):
    rig.docker("version")
    daemon = start_daemon(rig, prevent=True)
    ignored = rig.docker.run(ONE_GPU, "--label=gpu-cgroup-reconciler/ignore=true")
    served = rig.docker.run(ONE_GPU)
    steps.wait_for_prevention(served, devices_of(GPU))
    wait_for_metric(rig, "containers", 1, state="ignored")
    steps.reload(rig)
    assert daemon.stop() == 0
    assert (ignored.allowed(), served.allowed()) == (set(), devices_of(GPU))


def test_a_moved_uvm_major_is_granted_and_the_old_one_is_not(any_rig):
    container = any_rig.docker.run(ONE_GPU)
    repair_once(any_rig)
    wipe(any_rig, container)
    any_rig.load_driver(uvm_major=505)
    repair_once(any_rig)
    assert container.allowed(["505:0", "505:1", UVM, UVM_TOOLS]) == {"505:0", "505:1"}
    assert container.allowed() == {CONTROL, GPU.number}
