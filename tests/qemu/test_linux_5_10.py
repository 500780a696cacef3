"""Losses and repairs on Linux 5.10 and arm64, with the capabilities and the locked memory that they need."""

import contextlib
import json
import re
from types import SimpleNamespace

import pytest
import yaml

from tests.deploy.installer import INSTALL
from tests.qemu.arm64_node import OWN, Container, booted
from tests.qemu.checks import triggers_of
from tests.qemu.machine import wait_for
from tests.qemu.product import UNIT, Reconciler
from tests.support.images import CHECKOUT
from tests.support.product import CONFIG
from tests.support.report import Report

pytestmark = pytest.mark.debian(11)

LOW_LIMIT = 64 * 1024  # the kernel's default, which 16 programs use up


def daemonset_capabilities():
    documents = yaml.safe_load_all((CHECKOUT / "deploy/kubernetes/daemonset.yaml").read_text())
    [daemonset] = (each for each in documents if each["kind"] == "DaemonSet")
    [container] = daemonset["spec"]["template"]["spec"]["containers"]
    return set(container["securityContext"]["capabilities"]["add"])


@pytest.fixture(scope="module")
def boot(tmp_path_factory):
    """Keeps the guest for as long as the tests ask for the same hierarchy."""
    nodes = {}
    with contextlib.ExitStack() as stack:

        def get(cgroups):
            if cgroups not in nodes:
                stack.close()
                nodes.clear()
                machine = stack.enter_context(booted(cgroups, "deb", tmp_path_factory.mktemp("boot")))
                assert re.fullmatch(r"5\.10\.\S+ aarch64", machine.run("uname -rm"))
                machine.write(CONFIG, "dry_run = true\n")
                machine.run(f"{INSTALL['deb']} /packages/new.deb; systemctl stop {UNIT}")
                nodes[cgroups] = SimpleNamespace(
                    machine=machine,
                    run=machine.run,
                    reconciler=Reconciler(machine),
                    container=Container(machine),
                )
            return nodes[cgroups]

        yield get


@pytest.fixture
def node(boot, cgroups):
    node = boot(cgroups)
    yield node
    print(node.run(f"journalctl --quiet --lines=40 --unit={UNIT}"))
    node.reconciler.stop()


def once(node, capabilities, memlock=f"{LOW_LIMIT}"):
    """With only these capabilities, and a limit that is given as SOFT:HARD or as one number."""
    kept = " ".join(f"CAP_{name}" for name in capabilities)
    properties = f"-p 'CapabilityBoundingSet={kept}' -p LimitMEMLOCK={memlock}"
    command = f"systemd-run --quiet --pipe --collect {properties} reconciler once --output=json"
    return Report.printed_by(node.machine.attempt(command))


@pytest.mark.parametrize("cgroups", ["v1", "v2"])
def test_the_service_repairs_a_reload_and_an_update(node, cgroups):
    container, reconciler = node.container, node.reconciler
    container.assert_has_only(OWN)
    node.machine.systemctl("daemon-reload")
    container.assert_has_only(set())

    reconciler.start(prevent=False)
    container.wait_until_has_only(OWN)
    assert triggers_of(node, container, 1) == ["daemon-reload"]
    # No sweep falls within the test, so this repair shows that inotify's events are read correctly.
    node.run(f"docker update --cpu-shares=512 {container.id}")
    container.wait_until_has_only(OWN)
    reconciler.wait_for_repairs(2)
    wait_for(lambda: len(reconciler.history(container.id)) > 1, "the second incident")
    assert reconciler.history(container.id)[1]["trigger"]["kind"] == "runtime-update"


@pytest.mark.parametrize("cgroups", ["v1", "v2"])
def test_there_is_no_observer_and_the_processes_are_inferred(node, cgroups):
    container, reconciler = node.container, node.reconciler
    reconciler.start(prevent=False)
    container.wait_until_has_only(OWN)
    why = "cgroup v1" if cgroups == "v1" else "need Linux 6.1"
    assert why in " ".join(reconciler("status").stdout.split())
    assert why in json.loads(reconciler("doctor", "--output=json").stdout)["node"]["observer"]

    reconciler.configure(prevent=False, dry_run=True)
    reconciler.reload()
    node.machine.systemctl("daemon-reload")
    container.assert_has_only(set())
    node.run(f"docker exec -d {container.id} /bin/busybox sleep 4321")
    pid = int(wait_for(lambda: node.run("pgrep -f '^/bin/busybox sleep 4321' || true"), "the process"))
    reconciler.configure(prevent=False)
    reconciler.reload()
    reconciler.wait_for("processes_needing_restart", 1)
    incident = reconciler.history(container.id)[-1]
    [process] = incident["processes"]
    assert (incident["named_by"], process["pid"], process["refused_at"]) == ("inference", pid, None)
    assert 1 < process["container_pid"] < pid
    node.run(f"kill {pid}")


@pytest.mark.parametrize("cgroups", ["v1", "v2"])
def test_the_daemonsets_capabilities_suffice_and_net_admin_is_needed(node):
    container, capabilities = node.container, daemonset_capabilities()
    node.reconciler.configure(prevent=False)
    node.machine.systemctl("daemon-reload")
    container.assert_has_only(set())

    # A v1 host is a hybrid one, so its programs have to be listed too.
    report = once(node, capabilities - {"NET_ADMIN"})
    assert (report.status, report.state(container)) == (2, "unknown")
    assert "without CAP_NET_ADMIN" in report.messages(container)["unreadable-filter"]
    container.assert_has_only(set())

    assert once(node, capabilities).state(container) == "repaired"
    container.assert_has_only(OWN)
