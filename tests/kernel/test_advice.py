"""Each hint applies to this node and this container, and asks for nothing that is done already."""

import os

import pytest

from tests.support.report import Report
from tests.workbench import files, shapes
from tests.workbench.cgroup import BASE
from tests.workbench.files import UUIDS, with_companions

pytestmark = pytest.mark.kernel

DOCKER = {"name": "/docker/{id}", "bundle": "run/containerd/io.containerd.runtime.v2.task/moby/{id}"}
PODMAN = {"name": "/libpod-{id}", "bundle": "var/lib/containers/storage/vfs-containers/{id}/userdata"}
SCOPE = {"name": "/system.slice/cri-containerd-{id}.scope"}
ASKS = {"env": ["NVIDIA_VISIBLE_DEVICES=all"]}
IN_SPEC = {"devices": {"/dev/nvidia0": "195:0", "/dev/nvidiactl": "195:255"}, "granted": ()}


def run(bench, *arguments, **env):
    return Report.printed_by(bench.cli(*arguments, "-o", "json", **env))


def hints(report, code):
    return {finding["container"]: finding["hint"] for finding in report.findings if finding["code"] == code}


def rootless_docker(bench):
    files.write(bench.root / "run/user/1000/docker.pid", "1")


def rootless_podman(bench):
    bench.cgroup("/user.slice/user-1000.slice/user@1000.service/user.slice/podman-pause-5f1c.scope")


def only_a_login(bench):
    files.write(bench.root / "run/user/1000/bus", "")
    files.write(bench.root / "run/user/0/libpod/alive", "")


@pytest.mark.parametrize("arrange", [rootless_docker, rootless_podman, only_a_login])
def test_no_cgroups_stays_on_for_a_rootless_engine(v2, arrange):
    arrange(v2)
    v2.set_toolkit(no_cgroups=True)
    container = v2.healthy(0, granted=())

    by_doctor = hints(run(v2, "doctor"), "no-cgroups")
    by_explain = hints(run(v2, "explain", container.id), "no-cgroups")

    for hint in (by_doctor[None], by_doctor[container.id], by_explain[container.id]):
        assert ("no-cgroups = false" in hint, "rootless" in hint) == (
            arrange is only_a_login,
            arrange is not only_a_login,
        )
    assert "= false" not in hints(v2.once(dry_run=True), "no-cgroups")[container.id]


def test_no_cgroups_that_is_off_by_now_needs_only_a_new_container(v2):
    v2.set_toolkit(no_cgroups=True)
    container = v2.healthy(0, granted=())
    v2.set_toolkit()
    assert "does not set no-cgroups now" in hints(run(v2, "doctor"), "no-cgroups")[container.id]


def cure(bench, **programs):
    """With these versions of the runtimes as the only ones installed."""
    for name, version in programs.items():
        files.write(bench.root / "bin" / name, f"#!/bin/sh\necho {name} version {version}\n")
        (bench.root / "bin" / name).chmod(0o755)
    return run(bench, "doctor", PATH=str(bench.root / "bin"))["node"]["lasting_cure"]


def test_dev_char_links_are_advised_only_while_they_are_missing(v2):
    (v2.root / "run/systemd/system").mkdir(parents=True)
    container = v2.healthy(0, **SCOPE)
    (v2.dev / "char").mkdir()
    for number in sorted(with_companions(0, 1, 2)):
        os.symlink("../nvidia0", v2.dev / "char" / number)
    assert "create-dev-char-symlinks" in cure(v2, runc="1.1.5")
    os.symlink("../nvidia3", v2.dev / "char/195:3")
    assert "runc" not in cure(v2, runc="1.1.5")

    (v2.dev / "char/195:3").unlink()
    container.remove()
    v2.healthy(0)
    assert "runc" not in cure(v2, runc="1.1.5"), "the links do not matter to the cgroupfs driver"


def test_the_cure_for_pods_is_the_device_plugins(v2):
    pod = v2.pod([UUIDS[0]])
    assert cure(v2).startswith("switch the device plugin to CDI (GPU Operator: cdi.enabled=true). ")
    files.write(v2.root / "run/cdi/plugin.json", '{"kind": "k8s.device-plugin.nvidia.com/gpu"}')
    assert "recreate the pods" in cure(v2)
    pod.remove()
    assert cure(v2).startswith("none needed")


def test_the_cure_follows_what_started_the_containers(v2):
    v2.allocate()
    v2.container(**IN_SPEC, access="m", rules=[{"allow": True, "access": "rwm"}])
    assert "device plugin" in cure(v2), "a privileged agent says nothing about how pods get GPUs"
    v2.container(**IN_SPEC)
    assert cure(v2).startswith("none needed")

    v2.configure('[[cgroups]]\nmatch = "/job"\ngpus = ["nvidia1"]')
    v2.cgroup("/job").wipe().start()
    assert ("CDI" in (found := cure(v2)), "DeviceAllow=" in found) == (False, True)

    v2.healthy(2, **PODMAN)
    files.write(v2.root / "run/cdi/dra.yaml", "kind: k8s.gpu.nvidia.com/device")
    found = cure(v2, podman="3.4.4")
    assert all(step in found for step in ("upgrade Podman", "cdi generate", "--device nvidia.com/gpu"))
    assert "plugin" not in found
    files.write(v2.root / "etc/cdi/nvidia.yaml", "kind: nvidia.com/gpu")
    assert cure(v2, podman="4.3.1").startswith("start containers through CDI")


def test_a_container_is_told_the_ways_that_its_runtime_has(v2):
    docker, podman, pod = v2.container(**ASKS, **DOCKER), v2.container(**ASKS, **PODMAN), v2.pod(**ASKS)
    found = hints(run(v2, "doctor"), "hook-never-ran")
    ways = {id: ("--gpus" in hint, "runtime class" in hint) for id, hint in found.items()}
    assert ways == {docker.id: (True, False), podman.id: (False, False), pod.id: (False, True)}

    v2.set_toolkit(hardened=True)
    assert "request the GPU through CDI, not" in hints(run(v2, "doctor"), "hook-never-ran")[docker.id]


def test_a_refused_request_shows_in_explain_and_doctor(v2):
    v2.set_toolkit(hardened=True)
    unlisted = v2.container(**ASKS, hook=True)
    allocated = v2.pod([UUIDS[0]], env=[f"NVIDIA_VISIBLE_DEVICES={UUIDS[0]}"], hook=True, mounted=())
    in_cdi_mode = v2.container(**ASKS)
    files.write(in_cdi_mode.bundle / "runtime", "/usr/bin/nvidia-container-runtime")

    report = run(v2, "doctor")

    assert (report.of(unlisted), "hook-never-ran" in report.codes) == (None, False)
    assert "deviceListStrategy" in hints(report, "toolkit-refused")[allocated.id]
    for container, label in ((unlisted, ""), (allocated, "ml/trainer/main"), (in_cdi_mode, "")):
        assert report.messages(container)["toolkit-refused"].startswith(f"{label or container.id[:12]}: ")
        assert "volume mount" not in hints(report, "toolkit-refused")[container.id]
        text = v2.cli("explain", container.id).stdout
        assert ("toolkit-refused" in text, "Nothing to do" in text) == (True, False)


def excess(report, container):
    return report.messages(container)["excess-access"], hints(report, "excess-access")[container.id]


def test_excess_under_a_wide_grant_names_the_setting(bench):
    bench.configure(grant="major")
    container, bystander = bench.gpu_container(0), bench.container().wipe(shapes.allow("195:3"))
    report = bench.once()
    message, hint = excess(report, container)
    assert ("which are not among" in message, 'grant = "major"' in hint) == (True, True)
    message, hint = excess(report, bystander)
    assert ("which is not among" in message, "major" in hint) == (True, False)

    bench.configure()
    assert "A rule that the reconciler added" in excess(bench.once(dry_run=True), container)[1]


def test_excess_after_a_changed_allocation_names_the_allocation(bench):
    pod = bench.healthy(0, 1, make=bench.pod, ids=UUIDS[:2])
    bench.entries.clear()
    bench.allocate(files.entry(pod.uid, UUIDS[:1]))
    assert "allocation" in excess(bench.once(), pod)[1]


def test_excess_of_an_unrestricted_container_says_so(bench):
    pod = bench.pod([UUIDS[0]], wipe=False)
    assert "privileged" in excess(bench.once(), pod)[1]


def test_mknod_is_advised_only_where_it_can_work(v2):
    in_spec = v2.container(devices={"/dev/nvidia0": "195:0", "/dev/nvidia-uvm": "500:0"})
    files.make_node(v2.dev / "nvidia-uvm", "500:0")
    mounted = v2.gpu_container(1)
    found = hints(v2.once(dry_run=True), "stale-container-node")
    assert {id: "mknod" in hint for id, hint in found.items()} == {in_spec.id: True, mounted.id: False}


def test_a_configured_cgroup_is_not_told_to_recreate_a_container(v2):
    v2.configure('[[cgroups]]\nmatch = "/job"\ngpus = ["GPU-ffff"]')
    v2.cgroup("/job").wipe(BASE).start()
    assert "[[cgroups]]" in hints(run(v2, "doctor"), "unresolved-id")["/job"]


def test_an_selinux_boolean_that_is_on_is_not_advised(bench):
    files.write(bench.root / "sys/fs/selinux/enforce", "1")
    files.write(bench.root / "sys/fs/selinux/booleans/container_use_devices", "1 1")
    hint = hints(run(bench, "doctor"), "selinux").get(None, "")
    assert ("setsebool" in hint, "prog_run" in hint) == (False, 2 in bench.tops)
