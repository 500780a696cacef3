"""A denial by a cgroup above the container's is told from the container's own, and its cgroup is named."""

import json

import pytest

from reconciler.cgroup.directory import Directory
from tests.patches import kernels
from tests.support.waiting import wait_until
from tests.workbench import shapes
from tests.workbench.cgroup import BASE
from tests.workbench.files import with_companions

pytestmark = pytest.mark.kernel


def test_each_denying_ancestor_is_named(v2):
    outer = v2.cgroup("/a.slice").wipe([*BASE, *shapes.allow("195:255", "508:*")])
    v2.cgroup("/a.slice/b.slice").attach(shapes.ALLOW_ALL)
    inner = v2.cgroup("/a.slice/b.slice/c.slice").wipe([*BASE, *shapes.allow("195:*", "508:1")])
    container = v2.healthy(0, name="/a.slice/b.slice/c.slice/{id}")
    assert container.allowed() == {"195:255", "508:1"}
    expected = {
        "195:0": f"program {outer.programs()[0]} (systemd's) on /a.slice",
        "508:0": f"program {inner.programs()[0]} (systemd's) on /a.slice/b.slice/c.slice",
    }

    [explained] = json.loads(v2.cli("explain", container.id, "-o", "json").stdout)["containers"]
    assert {d["number"]: d["denied_by"] for d in explained["devices"] if d["denied_by"]} == expected
    message = v2.once(dry_run=True).messages(container)["parent-denies"]
    assert all(f"({number}): {denier}" in message for number, denier in expected.items())


def test_a_repair_that_succeeds_opens_no_ancestor(v2, monkeypatch):
    monkeypatch.setattr(Directory, "lineage", lambda _: pytest.fail("it looked at the ancestors"))
    v2.cgroup("/k8s.io").attach(shapes.ALLOW_ALL)
    container = v2.gpu_container(0)
    assert v2.once().state(container) == "repaired"


def test_a_v1_parents_hidden_denial_is_the_parents_and_the_rest_is_repaired(v1):
    parent = v1.cgroup("/k8s.io")
    parent.write("devices.deny", "c 195:0 rwm")
    container = v1.gpu_container(0)

    report = v1.once()

    assert (report.status, report.state(container)) == (1, "failed")
    assert "repair-failed" not in report.codes
    assert "a hidden denial in the parent cgroup /k8s.io" in report.messages(container)["parent-denies"]
    assert container.allowed() == with_companions()
    parent.write("devices.allow", "c 195:0 rwm")
    assert v1.once().state(container) == "repaired"
    assert container.allowed() == with_companions(0)


def test_the_daemon_goes_on_trying_under_a_hidden_denial(v1):
    parent = v1.cgroup("/k8s.io")
    parent.write("devices.deny", "c 195:0 rwm")
    container = v1.gpu_container(0)
    v1.daemon().wait_for('findings{code="parent-denies"}', 1)
    parent.write("devices.allow", "c 195:0 rwm")
    wait_until(lambda: container.allowed() == with_companions(0), "the repair")


def test_our_own_lack_of_privilege_is_not_blamed_on_the_parent(v1):
    v1.gpu_container(0)
    report = json.loads(v1.cli("once", "-o", "json", patch=kernels.without_sys_admin()).stdout)
    codes = {finding["code"] for finding in report["findings"]}
    assert codes & {"repair-failed", "parent-denies"} == {"repair-failed"}
