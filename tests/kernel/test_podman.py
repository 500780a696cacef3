"""Podman 5 and crun, recreated: an update that drops CDI's rules, and a pinned program."""

import json
import os
import time

import pytest

from reconciler.cgroup import bpf
from tests.support.guest import syscalls
from tests.support.history import unix_time
from tests.support.waiting import wait_until
from tests.workbench import files, shapes
from tests.workbench.cgroup import BASE
from tests.workbench.files import with_companions

pytestmark = pytest.mark.kernel

OWN = with_companions(1)
PRIVILEGED = {"io.podman.annotations.privileged": "TRUE"}
NODES = {
    "/dev/nvidia1": "195:1",
    "/dev/nvidiactl": files.CONTROL,
    "/dev/nvidia-uvm": files.UVM,
    "/dev/nvidia-uvm-tools": files.UVM_TOOLS,
}


def quadlet(bench, **options):
    container = bench.container(
        "/system.slice/llama.service/libpod-payload-{id}",
        "var/lib/containers/storage/overlay-containers/{id}/userdata",
        **{"devices": NODES, "env": ["NVIDIA_VISIBLE_DEVICES=void"], "granted": ()} | options,
    )
    (bench.root / "run/crun" / container.id).mkdir(parents=True)
    return container


def rewrite_spec(container, kept=()):
    path = container.bundle / "config.json"
    spec = json.loads(path.read_text())
    rules = spec["linux"]["resources"]["devices"]
    rules[1:] = [rule for rule in rules[1:] if f"{rule['major']}:{rule['minor']}" in kept]
    time.sleep(0.03)  # start times are counted in hundredths of a second
    files.write(path, json.dumps(spec))


def remove_rules(container):
    path = container.bundle / "config.json"
    spec = json.loads(path.read_text())
    del spec["linux"]["resources"]["devices"]
    time.sleep(0.03)
    files.write(path, json.dumps(spec))


def install_podman(bench, monkeypatch, version):
    podman = bench.root / "bin/podman"
    files.write(podman, f"#!/bin/sh\necho podman version {version}\n")
    podman.chmod(0o755)
    monkeypatch.setenv("PATH", f"{podman.parent}:{os.environ['PATH']}")


def update(container):
    rewrite_spec(container)
    container.replace_programs()


def test_what_was_seen_before_the_update_comes_back_and_the_update_is_named(v2):
    container = quadlet(v2)
    assert v2.once().state(container) == "ok"
    update(container)
    assert container.allowed() == set()
    assert (v2.once().state(container), container.allowed()) == ("repaired", OWN)
    [incident] = v2.history()
    assert incident["trigger"]["kind"] == "runtime-update"


def test_a_first_sight_after_the_update_is_unknown_until_the_operator_vouches(v2):
    container = quadlet(v2)
    update(container)
    report = v2.once()
    assert (report.state(container), container.allowed()) == ("unknown", set())
    assert "`podman update` removed" in report.messages(container)["unproven-devices"]
    assert v2.once(container.id, trust_mounts=True).state(container) == "repaired"
    assert container.allowed() == OWN


def test_an_update_that_crun_refused_raises_no_alarm(v2):
    container = quadlet(v2)
    rewrite_spec(container)
    report = v2.once()
    entry = report.of(container)
    assert (entry["state"], set(entry["expected"]), entry["excess"]) == ("ok", OWN, [])
    assert (entry["evidence"], report.codes(container)) == ("runtime: devices in the OCI spec", set())


def test_a_node_whose_rule_gives_less_than_rw_is_never_granted(v2):
    container = quadlet(v2, access="r")
    rewrite_spec(container, kept=OWN)
    container.replace_programs()
    v2.once(container.id, trust_mounts=True)
    assert container.allowed() == set()


def test_a_privileged_container_is_the_same_after_an_update(v2, monkeypatch):
    install_podman(v2, monkeypatch, "5.8.6")
    every_node = NODES | {f"/dev/nvidia{minor}": f"195:{minor}" for minor in range(len(files.UUIDS))}
    container = quadlet(v2, devices=every_node, annotations=PRIVILEGED, granted=None, wipe=False)
    remove_rules(container)
    report = v2.once()
    entry = report.of(container)
    assert (entry["state"], set(entry["expected"]), entry["at_risk"]) == (
        "ok",
        set(every_node.values()),
        False,
    )
    assert report.codes(container) == set()


def test_podmans_annotation_alone_does_not_make_a_container_privileged(v2):
    container = quadlet(v2, annotations=PRIVILEGED)
    update(container)
    assert (v2.once().state(container), container.allowed()) == ("unknown", set())


@pytest.mark.parametrize(("version", "at_risk"), [("4.3.1", False), ("5.3.2", False), ("5.4.0", True)])
def test_the_risk_depends_on_podmans_version_and_on_cdi(v2, monkeypatch, version, at_risk):
    install_podman(v2, monkeypatch, version)
    by_cdi, by_path = quadlet(v2), quadlet(v2, env=[])
    report = v2.once()
    assert (report.of(by_cdi)["at_risk"], report.of(by_path)["at_risk"]) == (at_risk, False)


def test_a_pinned_program_that_comes_back_does_not_date_the_loss_to_the_start(v2):
    """crun loads it after the first process has begun, but before it writes the pid file."""
    bundle = "var/lib/containers/storage/overlay-containers/{id}/userdata"
    container = v2.healthy(1, name="/machine.slice/libpod-{id}.scope", bundle=bundle)
    time.sleep(0.03)
    pinned = syscalls.load(shapes.crun(BASE))
    files.write(v2.root / f"run/containers/storage/overlay-containers/{container.id}/userdata/pidfile", "")
    time.sleep(0.1)
    attached_at = time.time()
    syscalls.attach(container.path, pinned)
    os.close(pinned)
    assert (v2.once().state(container), container.allowed()) == ("repaired", OWN)
    assert unix_time(v2.history()[0]["lost_at"]) > attached_at - 0.05


def test_the_daemon_hears_an_update_although_crun_attaches_without_an_event(v2):
    container = quadlet(v2)
    v2.daemon()
    cgroup = os.open(container.path, os.O_PATH | os.O_DIRECTORY)
    with bpf.loaded(shapes.crun(BASE), "") as program:
        bpf.attach(cgroup, program)
    os.close(cgroup)
    # crun writes pids.max next. Without controllers, this is the only kind of limit that there is to write.
    (container.path / "cgroup.max.depth").write_text("8")
    wait_until(lambda: container.allowed() == OWN, "the repair")


def test_an_update_that_drops_another_vendors_cdi_device_too_is_a_wipe(v2):
    container = quadlet(v2, devices=NODES | {"/dev/kvm": "10:232"})
    v2.daemon()
    rewrite_spec(container)
    container.replace_programs()
    container.wait_for(OWN)
