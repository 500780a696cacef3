"""Podman 5 with a crun that pins its device program, and has systemd attach it with BPFProgram=."""

import errno

import pytest

from tests.qemu.checks import check_quiet, incidents_of, triggers_of
from tests.qemu.container import Container, RootlessContainer
from tests.qemu.engines import HOOKS, RootlessPodman
from tests.qemu.payload import PROBE_IMAGE
from tests.rig.standins.driver import GPUS
from tests.support.engines import COMPANIONS

pytestmark = [pytest.mark.debian("sid"), pytest.mark.parametrize("cgroups", ["v2"])]

GPU, OTHER_GPU = GPUS[3], GPUS[1]
# The processes then run in the scope itself, where the hook finds a program to patch.
NO_SUBGROUP = "--annotation=run.oci.systemd.subgroup="
QUADLET_MASK = "/etc/systemd/system-generators/podman-system-generator"
TOOLKIT_CONFIG = "/etc/nvidia-container-runtime/config.toml"


def test_cdi_loses_nothing_under_a_pinned_program(node):
    container = node.podman.run_with_cdi(GPU)
    assert "/sys/fs/bpf/crun/" in container.unit_property("BPFProgram")[0]

    def refused_update():
        """Podman sends device rules that lack CDI's, and crun cannot change a pinned program."""
        with pytest.raises(AssertionError, match="not supported when using BPFProgram"):
            node.podman.update(container)

    # With no daemon yet, so the refusal is not ours, and our first sight is of the spec that it leaves.
    refused_update()
    report = check_quiet(
        node,
        {container: node.driver.devices_of(GPU)},
        lambda: container.set_property("TasksMax=500"),
        node.reload_systemd,
    )
    assert (report.of(container)["name"], report.of(container)["runtime"]) == (container.name, "podman")
    assert "pinned program, which allows its devices" in report.of(container)["risk"]


def test_the_hook_cannot_start_a_container_in_a_subgroup(node):
    """It finds no program there, and the kernel refuses the one that it makes from nothing."""
    with pytest.raises(AssertionError, match="error executing hook"):
        node.podman.run_with(GPU)
    assert node.reconciler.audit().containers == []


def test_a_reload_attaches_the_pinned_program_again(node, record):
    devices, reconciler = node.driver.devices_of(GPU), node.reconciler
    container = node.podman.run_with(GPU, NO_SUBGROUP)
    container.assert_has_only(devices)

    node.reload_systemd()
    container.assert_has_only(set())
    report = reconciler.audit()
    listed = report.of(container)
    assert (listed["state"], set(listed["missing"]), listed["at_risk"]) == ("drifted", devices, True)
    assert "BPFProgram=" in report.messages(container)["not-prevented"]

    reconciler.start()
    container.wait_until_has_only(devices)
    programs = len(container.filter())
    for trigger in (node.reload_systemd, node.reexec_systemd):
        trigger()
        container.wait_until_has_only(devices)
    assert triggers_of(node, container, 3) == ["daemon-reload"] * 3

    # These take nothing. crun compares its pinned program with the spec, so ours must not take its place.
    reconciler.stop()
    node.podman.update(container)
    container.set_property("TasksMax=500")
    container.assert_has_only(devices)
    assert (len(container.filter()), container.unit_property("DeviceAllow")) == (programs, [])
    record(f"{programs} programs stay attached")


def test_an_update_that_takes_nothing_changes_no_verdict(node):
    """Podman rewrites each of these bundles, but the runtime leaves the device filter as it is."""
    podman = node.podman
    podman.install_cdi_spec()
    cdi = f"--device=nvidia.com/gpu={GPU.uuid}"
    unpinned = "--runtime=crun", "--cgroup-manager=cgroupfs", cdi
    by_runc = podman.run("--runtime=runc", cdi)
    mapped = podman.run(*unpinned, "--uidmap=0:100000:65536", "--gidmap=0:100000:65536")
    privileged = podman.run(*unpinned, "--privileged")
    containers = by_runc, mapped, privileged
    for container in containers:
        podman.update(container)
    node.reload_systemd()

    report = node.reconciler.audit()
    for container in containers:
        entry = report.of(container)
        assert (entry["state"], entry["at_risk"], entry["needs_reconciler"]) == ("ok", False, False), entry
        assert report.codes(container) == set()
    by_runc.assert_has_only(node.driver.devices_of(GPU))
    # As in a rootless container, no node can be made in its /dev.
    assert RootlessContainer(node.machine, mapped.name).errors() == dict.fromkeys((*COMPANIONS, GPU.path), 0)
    assert len(report.of(privileged)["expected"]) == len(GPUS) + len(COMPANIONS)


@pytest.fixture
def quadlet(node):
    """Starts a service from these lines of a .container file, and returns its container."""
    names = []

    def start(**services):
        for name, lines in services.items():
            common = f"Image={PROBE_IMAGE}\nContainerName={name}\nExec={name}\nNetwork=none"
            unit = f"[Container]\n{common}\n{lines}\n[Service]\nTimeoutStartSec=300\n"
            node.machine.write(f"/etc/containers/systemd/{name}.container", unit)
        names.extend(services)
        node.run(f"systemctl daemon-reload; systemctl start {' '.join(services)}")
        return [Container(node.machine, name) for name in services]

    node.podman.load_image()
    node.run(f"rm {QUADLET_MASK}")
    yield start
    node.run(f"ln -s /dev/null {QUADLET_MASK}; rm -f /etc/containers/systemd/*.container")
    node.machine.attempt(f"systemctl stop {' '.join(names)}")


def test_quadlet_survives_systemd_but_not_an_update(node, quadlet):
    podman, reconciler = node.podman, node.reconciler
    podman.install_hook()
    podman.install_cdi_spec()
    hooked, by_cdi, unwatched = quadlet(
        hooked=f"GlobalArgs={HOOKS}\nEnvironment=NVIDIA_VISIBLE_DEVICES={GPU.uuid}",
        cdi=f"AddDevice=nvidia.com/gpu={OTHER_GPU.uuid}",
        unwatched=f"AddDevice=nvidia.com/gpu={GPUS[2].uuid}",
    )
    assert hooked.cgroup == f"/system.slice/hooked.service/libpod-payload-{hooked.id}"
    given = {hooked: node.driver.devices_of(GPU), by_cdi: node.driver.devices_of(OTHER_GPU)}
    node.machine.systemctl("set-property", "--runtime", "hooked.service", "TasksMax=500")
    node.reload_systemd()
    for container, devices in given.items():
        container.assert_has_only(devices)

    # Before our first sight. The hook's mounts remain as evidence, but nothing of CDI's rules does.
    for container in (hooked, unwatched):
        podman.update(container)
        container.assert_has_only(set())
    report = reconciler.audit()
    assert [report.state(each) for each in (hooked, by_cdi, unwatched)] == ["drifted", "ok", "unknown"]
    assert "`podman update` removed" in report.messages(unwatched)["unproven-devices"]
    for container in given:
        entry = report.of(container)
        assert (entry["name"], entry["runtime"], entry["at_risk"]) == (container.name, "podman", True)

    reconciler.start()
    hooked.wait_until_has_only(given[hooked])
    for container, devices in given.items():
        podman.update(container)
        container.wait_until_has_only(devices)
    assert triggers_of(node, hooked, 2) + triggers_of(node, by_cdi, 1) == ["runtime-update"] * 3
    reconciler.stop()
    unwatched.assert_has_only(set())

    # The record on the cgroup outlasts both the daemon and the spec's rules.
    podman.update(by_cdi)
    # A service's device policy is its author's choice, so we report it and do not overrule it.
    node.machine.systemctl("set-property", "--runtime", "hooked.service", "DevicePolicy=closed")
    report = reconciler.once()
    assert (report.state(hooked), report.state(by_cdi)) == ("failed", "repaired")
    by_cdi.assert_has_only(given[by_cdi])
    assert "on /system.slice/hooked.service" in report.messages(hooked)["parent-denies"]
    hooked.assert_has_only(set())


@pytest.fixture
def rootless(node):
    podman = RootlessPodman(node.machine)
    podman.log_in()
    yield podman
    podman.remove_containers()
    node.run(f"rm -f {TOOLKIT_CONFIG}; systemctl set-property --runtime user.slice DevicePolicy=auto")


def test_a_rootless_container_gets_a_true_answer(node, rootless):
    reconciler = node.reconciler
    node.machine.write(TOOLKIT_CONFIG, "[nvidia-container-cli]\nno-cgroups = true\n")
    by_cdi, hooked = rootless.run_with_cdi(GPU), rootless.run_with(OTHER_GPU)
    gpus = {by_cdi: GPU, hooked: OTHER_GPU}

    def check(error, state, codes):
        report = reconciler.once()
        for container, gpu in gpus.items():
            assert container.errors() == dict.fromkeys((*COMPANIONS, gpu.path), error)
            entry = report.of(container)
            assert (entry["state"], set(entry["expected"])) == (state, node.driver.devices_of(gpu))
            assert {f["code"] for f in report.findings if f["container"] == entry["id"]} == codes
            assert set(container.marks()) == {"trusted.gpu-cgroup-reconciler.worked"}

    def set_policy(policy):
        node.run(f"systemctl set-property --runtime user.slice DevicePolicy={policy}")

    reconciler.start()
    rootless.update(by_cdi)
    node.reload_systemd()
    check(0, "ok", set())
    assert reconciler.metric("containers", state="ok") == 2

    set_policy("closed")
    reconciler.wait_for("containers", 2, state="failed")
    check(errno.EPERM, "failed", {"parent-denies"})
    set_policy("auto")
    # Lifting a policy raises no event, but the daemon looks again at a container that has failed.
    reconciler.wait_for("containers", 0, state="failed")
    [incident] = incidents_of(node, by_cdi, 1)
    assert incident["trigger"]["detail"] == "DevicePolicy was set on user.slice"
    reconciler.stop()

    node.run("chgrp video /dev/nvidia*; chmod 660 /dev/nvidia*")
    # The observer saw each probe refused under the slice's policy, and both are still running.
    check(errno.EACCES, "unknown", {"node-permissions", "restart-application"})
