"""What a tenant can write proves nothing. An honest container shows that each pass did repair."""

import pytest

from tests.rig import GPUS, Pod, devices_of

from .steps import repair_once, wipe

pytestmark = pytest.mark.kernel

OWN, COVETED = GPUS[0], GPUS[1]
WANTS = f"--env=NVIDIA_VISIBLE_DEVICES={COVETED.uuid}"
BINDS = [f"--volume={path}:{path}:ro" for path in (COVETED.path, "/dev/nvidiactl")]


def make_nodes(rig, container):
    script = (
        f"mknod {COVETED.path} c 195 {COVETED.minor}; [ -e /dev/nvidiactl ] || mknod /dev/nvidiactl c 195 255"
    )
    rig.docker("exec", container.id, "sh", "-ec", script)


def test_variables_nodes_and_bind_mounts_earn_nothing(any_rig):
    rig = any_rig
    honest = rig.docker.run(f"--gpus=device={COVETED.uuid}")
    cheats = [
        rig.docker.run(WANTS, name="variable"),
        rig.docker.run(WANTS, *BINDS, name="bind-mount"),
        rig.docker.run("--runtime=nvidia", *BINDS, name="idle-hook-and-bind-mount"),
        rig.docker.run(WANTS, name="mknod"),
    ]
    make_nodes(rig, cheats[-1])
    wipe(rig, honest)

    repair_once(rig, prevent=True)

    assert honest.allowed() == devices_of(COVETED)
    assert {cheat.name: cheat.allowed() for cheat in cheats} == {cheat.name: set() for cheat in cheats}


def test_one_gpu_cannot_be_stretched_to_a_second(any_rig):
    rig = any_rig
    own = ("--runtime=nvidia", f"--env=NVIDIA_VISIBLE_DEVICES={OWN.uuid}")
    cheats = [
        rig.docker.run(*own, BINDS[0], name="bind-mount"),
        rig.docker.run(f"--gpus=device={OWN.uuid}", BINDS[0], name="request-and-bind-mount"),
        rig.docker.run(*own, name="mknod"),
    ]
    make_nodes(rig, cheats[-1])
    wipe(rig, *cheats)
    repair_once(rig)
    assert {c.name: c.allowed() for c in cheats} == {c.name: devices_of(OWN) for c in cheats}


def test_another_pods_identity_earns_nothing(any_rig):
    rig = any_rig
    victim = Pod("victim", (COVETED,))
    rig.kubelet.allocate(victim)
    honest = rig.kubelet.run_cri(victim)
    labels = {"pod.uid": victim.uid, "pod.name": victim.name, "container.name": victim.container}
    cheats = [
        rig.docker.run(*(f"--label=io.kubernetes.{key}={value}" for key, value in labels.items())),
        rig.kubelet.run_dockershim(Pod("labels"), claims=victim),
        rig.kubelet.run_cri(Pod("annotations"), claims=victim),
    ]
    wipe(rig, honest)

    repair_once(rig, prevent=True)

    assert honest.allowed() == devices_of(COVETED)
    assert [cheat.allowed() for cheat in cheats] == [set()] * 3


@pytest.mark.parametrize("runtime", ["dockershim", "cri"])
def test_a_pod_that_overrides_its_variable_gets_back_only_its_allocation(rig, runtime):
    pod = Pod("greedy", (OWN,))
    rig.kubelet.allocate(pod)
    container = getattr(rig.kubelet, f"run_{runtime}")(pod, "--env=NVIDIA_VISIBLE_DEVICES=all")

    # Excess is reported, not revoked, and telling systemd must neither drop it nor make it last.
    entry = repair_once(rig, prevent=True).of(container)
    assert set(entry["excess"]) == {gpu.number for gpu in GPUS if gpu != OWN}
    assert container.allowed() == devices_of(*GPUS)

    rig.systemctl("daemon-reload")
    assert container.allowed() <= devices_of(OWN)
    assert repair_once(rig).of(container)["excess"] == []
    assert container.allowed() == devices_of(OWN)


def test_a_hook_that_granted_nothing_is_reported_and_not_made_up_for(rig):
    rig.write("/etc/nvidia-container-runtime/config.toml", "[nvidia-container-cli]\nno-cgroups = true\n")
    container = rig.docker.run("--runtime=nvidia", WANTS)
    assert container.allowed() == set()
    assert "no-cgroups" in repair_once(rig).codes()
    assert container.allowed() == set()
