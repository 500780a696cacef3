"""The unit file as shipped, hardening included, under a real systemd."""

import pytest

from tests.deploy.support import HISTORY, service_can_write
from tests.rig import GPUS, Pod, devices_of, wait_until
from tests.rig.product import UNIT
from tests.support.crashes import assert_no_crash
from tests.support.product import toml

from .steps import reload, wait_for_access, wait_for_metric, wait_for_prevention, wait_for_repairs, wipe

pytestmark = pytest.mark.kernel

DEVICES = devices_of(GPUS[0])


@pytest.fixture
def rig(rig):
    rig.write(f"/etc/systemd/system/{UNIT.name}", UNIT.read_text())
    yield rig
    print(journal(rig))
    assert_no_crash(rig.sh(f"journalctl --no-pager --output=cat --unit={UNIT.name}"))


def journal(rig):
    return rig.sh(f"journalctl --no-pager --lines=60 --unit={UNIT.name}")


def show(rig, name):
    return rig.systemctl("show", "--value", f"--property={name}", UNIT.name)


def test_it_repairs_containers_of_every_engine(rig):
    pod = Pod("train", GPUS[:1])
    rig.kubelet.allocate(pod)
    variable = "--env=NVIDIA_VISIBLE_DEVICES=0"
    containers = [rig.docker.run("--gpus=device=0"), rig.kubelet.run_cri(pod), rig.podman.run(variable)]
    wipe(rig, *containers)
    rig.reconciler.configure(prevent=False, sweep_interval=3600)

    rig.systemctl("start", UNIT.name)
    for container in containers:
        wait_for_access(container, DEVICES)

    # Its mounts were made after the unit's own mount namespace.
    containers.append(rig.docker.run("--runtime=nvidia", variable))
    reload(rig)
    wait_for_repairs(rig, 7)
    for container in containers:
        wait_for_access(container, DEVICES)
    assert rig.reconciler.metric("source_up") == sum(
        sample.name == "gpu_cgroup_source_up" for sample in rig.reconciler.samples()
    )


def test_with_no_config_it_prevents_and_stopping_it_harms_nothing(rig):
    rig.systemctl("start", UNIT.name)
    container = rig.docker.run("--gpus=device=0")
    wait_for_prevention(container, DEVICES)
    rig.systemctl("stop", UNIT.name)
    assert show(rig, "Result") == "success"
    reload(rig)
    assert container.allowed() == DEVICES


def test_a_reload_applies_a_good_config_and_refuses_a_bad_one(rig):
    container = rig.docker.run("--gpus=device=0")
    wipe(rig, container)
    rig.reconciler.configure(dry_run=True)
    rig.systemctl("start", UNIT.name)
    pid = show(rig, "MainPID")

    rig.reconciler.configure(dry_rum=False)
    assert rig.run("systemctl", "reload", UNIT.name, check=False).returncode != 0
    wait_until(lambda: "did you mean dry_run?" in journal(rig), "the reason in the journal")
    assert show(rig, "ActiveState") == "active"
    assert rig.reconciler.metric("dry_run") == 1
    wait_for_metric(rig, "config_reloads_total", 1, result="refused")
    assert container.allowed() == set()

    rig.reconciler.configure(dry_run=False)
    rig.systemctl("reload", UNIT.name)
    wait_for_access(container, DEVICES)
    wait_for_metric(rig, "config_reloads_total", 1, result="applied")
    assert show(rig, "MainPID") == pid


def test_it_can_write_its_history_and_nothing_beside_it(rig):
    container = rig.docker.run("--gpus=device=0")
    wipe(rig, container)
    rig.systemctl("start", UNIT.name)
    wait_until(lambda: container.name in rig.reconciler("history", "--output=json").stdout, "the incident")
    assert container.name in rig.reconciler("status", "--output=json").stdout
    assert rig.sh('stat --format="%U %a" "$1"', HISTORY) == "root 700"
    assert not service_can_write(rig, "/var/lib")


@pytest.mark.parametrize("read_only", [HISTORY, "/var/lib"])
def test_it_starts_and_repairs_with_its_history_on_a_read_only_disk(rig, read_only):
    container = rig.docker.run("--gpus=device=0")
    wipe(rig, container)
    rig.sh('mkdir -p "$1"; mount --rbind "$1" "$1"; mount -o remount,bind,ro "$1"', read_only)
    rig.systemctl("start", UNIT.name)
    wait_for_access(container, DEVICES)
    rig.systemctl("reload", UNIT.name)
    wait_for_metric(rig, "source_up", 0, source="history")


@pytest.mark.parametrize("history", ['/srv/new/it\'s "100%n" ${HOME} a\\b', "/var/tmp/a:b"])
def test_an_installed_unit_follows_the_config_that_it_was_given(rig, history):
    config = "/etc/my ${HOME} 100%n.toml"
    rig.write(config, f"[paths]\n{toml({'history': history})}")
    rig.run("reconciler", "install-unit", "--config", config)
    rig.systemctl("start", UNIT.name)
    assert rig.sh('stat --format="%U %a" "$1"', history) == "root 700"
    assert service_can_write(rig, history)

    rig.reconciler.configure(not_the_services_config=True)
    rig.systemctl("reload", UNIT.name)
    wait_for_metric(rig, "config_reloads_total", 1, result="applied")
    rig.reconciler.configure()
    rig.write(config, "dry_rum = true\n")
    assert rig.run("systemctl", "reload", UNIT.name, check=False).returncode != 0
    wait_until(lambda: "did you mean dry_run?" in journal(rig), "the reason in the journal")
    assert show(rig, "ActiveState") == "active"


def test_a_history_directory_that_cannot_be_made_does_not_stop_the_service(rig):
    rig.reconciler.configure('[paths]\nhistory = "/sys/history"')
    rig.run("reconciler", "install-unit")
    assert "/sys/history" in show(rig, "ReadWritePaths")
    rig.systemctl("start", UNIT.name)
    wait_for_metric(rig, "source_up", 0, source="history")

    rig.reconciler.configure('[paths]\nhistory = "/srv/two\\nlines"')
    refused = rig.reconciler("install-unit")
    assert (refused.returncode, "line break" in refused.stderr) == (2, True)


def test_it_is_restarted_after_a_crash_and_finishes_the_job(rig):
    container = rig.docker.run("--gpus=device=0")
    rig.reconciler.configure(prevent=False)
    rig.systemctl("start", UNIT.name)
    pid = show(rig, "MainPID")
    rig.run("kill", "-STOP", pid)
    wipe(rig, container)
    rig.run("kill", "-KILL", pid)

    wait_for_access(container, DEVICES)
    assert show(rig, "NRestarts") == "1"


def test_it_feeds_the_watchdog(rig):
    rig.write(f"/etc/systemd/system/{UNIT.name}.d/sooner.conf", "[Service]\nWatchdogSec=6\n")
    rig.systemctl("start", UNIT.name)
    seen = set()

    def fed_twice():
        seen.add(show(rig, "WatchdogTimestampMonotonic"))
        return len(seen) > 2

    wait_until(fed_twice, "the watchdog to be fed")
    assert (show(rig, "NRestarts"), show(rig, "ActiveState")) == ("0", "active")
