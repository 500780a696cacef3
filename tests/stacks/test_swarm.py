"""Docker Swarm, which hands out GPUs as generic resources."""

import pytest

from tests.rig import GPUS, MODESET, devices_of, wait_until
from tests.rig.engines import IMAGE, SLEEP, Docker

from .checks import check_loss_and_repair, check_quiet, reload_from
from .toolkits import on_toolkits

ADVERTISED = GPUS[1:3]


def start_swarm(rig):
    settings = {
        "default-runtime": "nvidia",
        "live-restore": False,  # Swarm refuses it
        "node-generic-resources": [f"GPU={gpu.uuid}" for gpu in ADVERTISED] + ["DISK=ssd0"],
    }
    rig.docker = Docker(rig, rig.containerd, settings)
    rig.docker("swarm", "init", "--advertise-addr=127.0.0.1", "--listen-addr=127.0.0.1:2377")
    # No service publishes a port, and the routing mesh would listen on every address.
    wait_until(lambda: rig.docker("network", "ls", "--quiet", "--filter=name=ingress"), "the ingress network")
    rig.docker("network", "rm", "ingress", input="y\n")


def create_service(rig, name, *options):
    # Swarm asks a registry for an image that it is given by name, even if the node has it.
    image = rig.docker("image", "inspect", "--format={{.Id}}", IMAGE)
    fixed = ("--detach", "--no-resolve-image", "--network=host", f"--name={name}")
    rig.docker("service", "create", *fixed, *options, image, *SLEEP)


def tasks_of(rig, service, count):
    def running():
        label = f"--filter=label=com.docker.swarm.service.name={service}"
        names = rig.docker("ps", "--format={{.Names}}", label).split()
        return names if len(names) == count else None

    names = wait_until(running, lambda: rig.docker("service", "ps", "--no-trunc", service))
    return [rig.docker.container(name) for name in names]


def reserved_gpu(rig, task):
    variables = rig.docker("inspect", '--format={{join .Config.Env " "}}', task.id).split()
    [gpu] = [gpu for gpu in GPUS if f"DOCKER_RESOURCE_GPU={gpu.uuid}" in variables]
    return gpu


@on_toolkits("1.17", "1.20")
def test_each_replica_gets_back_the_gpu_that_swarm_reserved(boot, toolkit):
    rig = boot(debian="sid", toolkit=toolkit)
    rig.toolkit.configure(mode="legacy", swarm=True)
    start_swarm(rig)
    # Every CUDA image sets this variable, and the reservation outranks it.
    create_service(
        rig, "train", "--replicas=2", "--generic-resource=GPU=1", "--env=NVIDIA_VISIBLE_DEVICES=all"
    )
    create_service(rig, "web")
    replicas, [web] = tasks_of(rig, "train", 2), tasks_of(rig, "web", 1)
    reserved = {task: reserved_gpu(rig, task) for task in replicas}
    assert set(reserved.values()) == set(ADVERTISED)

    given = {task: devices_of(gpu) for task, gpu in reserved.items()} | {web: set()}
    incidents = check_loss_and_repair(rig, given, reload_from(rig, "upgrade"), "daemon-reload")
    assert [incidents[task]["name"] for task in replicas] == [task.name for task in replicas]
    assert {task.id for task in tasks_of(rig, "train", 2)} == {task.id for task in replicas}
    # Docker reports the version of its default runtime, and we need that of the runc behind it.
    runc = rig.sh("runc --version").split()[2]
    assert f"runc {runc}," in " ".join(rig.reconciler("doctor").stdout.split())


@pytest.mark.toolkit
def test_a_task_loses_nothing_under_the_default_mode_of_toolkit_1_20(boot):
    """That mode puts the devices in the OCI spec."""
    rig = boot(debian="sid", toolkit="1.20")
    rig.toolkit.configure(swarm=True)
    start_swarm(rig)
    create_service(rig, "train", "--generic-resource=GPU=1")
    [task] = tasks_of(rig, "train", 1)

    given = {task: devices_of(reserved_gpu(rig, task)) | {MODESET}}
    assert check_quiet(rig, given, reload_from(rig, "upgrade")).of(task)["needs_reconciler"] is False


def test_a_reservation_that_the_toolkit_ignores_is_reported_and_grants_nothing(boot):
    """Without `swarm-resource` in its config, the toolkit does not read Swarm's variable."""
    rig = boot(debian=13)
    start_swarm(rig)
    create_service(rig, "train", "--generic-resource=GPU=1")
    create_service(rig, "store", "--generic-resource=DISK=1")
    [train], [store] = tasks_of(rig, "train", 1), tasks_of(rig, "store", 1)

    report = rig.reconciler.once()
    assert report.messages(train).keys() == {"hook-never-ran"}
    assert "Swarm reserved a GPU" in report.messages(train)["hook-never-ran"]
    assert (report.of(store), report.messages(store)) == (None, {})
    train.assert_has_only(set())
