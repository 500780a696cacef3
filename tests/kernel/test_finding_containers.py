"""A container is known by its bundle and its pid file, whatever it and the cgroups around it are called."""

import os
import secrets

import pytest

from reconciler.reconcile import registry
from tests.workbench import files
from tests.workbench.files import with_companions

pytestmark = pytest.mark.kernel

GIVEN = with_companions(0)
DEFAULT = "run/containerd/io.containerd.runtime.v2.task/default/{id}"


def owned_by_a_user(bench, name):
    parent = bench.cgroup(name)
    os.chown(parent.path, 1000, 1000)
    return parent


def test_each_new_container_is_repaired_at_once_under_any_parent(bench):
    owned_by_a_user(bench, "/hadoop-yarn")
    owned_by_a_user(bench, "/hadoop-yarn/container_1")
    parents = ["/hadoop-yarn/container_1", "/machine-learning", "/lxc.payload.x", f"/{secrets.token_hex(32)}"]
    first = [bench.healthy(0, name=parent + "/{id}").write_pid_file() for parent in parents]
    daemon = bench.daemon()
    second = [bench.healthy(0, name=parent + "/{id}").write_pid_file() for parent in parents]
    for container in second:
        daemon.wait_for("container_missing_devices", 0, container=container.id[:12])
    for container in (*first, *second):
        container.wipe().wait_for(GIVEN)

    # Its process ends before its cgroup goes, which no watch is on.
    first[0].stop()
    (first[0].bundle.parent / "other").mkdir()
    daemon.wait_for("container_missing_devices", None, container=first[0].id[:12])


def test_once_lists_a_pod_that_only_its_bundle_leads_to(v2):
    owned_by_a_user(v2, "/kubepods")
    pod = v2.pod([files.UUIDS[0]]).write_pid_file()
    assert (v2.once().state(pod), pod.allowed()) == ("repaired", GIVEN)


def test_a_users_cgroup_with_the_path_of_a_container_gains_nothing(v1):
    owned_by_a_user(v1, "/hadoop-yarn")
    container = v1.gpu_container(0, name="/hadoop-yarn/{id}").write_pid_file()
    # On v1 the parent's owner can rename its children.
    container.path.rename(container.path.with_name("moved"))
    impostor = v1.cgroup(container.name).wipe().start(v1.hook_mounts(0))
    assert (v1.once().containers, impostor.allowed()) == ([], set())


def test_a_lookalike_does_not_hide_the_container_that_it_is_named_after(bench):
    owned_by_a_user(bench, "/hadoop-yarn")
    container = bench.gpu_container(0, name="/hadoop-yarn/{id}").write_pid_file()
    bench.container(wipe=False).child(container.id).start()
    assert (bench.once().state(container), container.allowed()) == ("repaired", GIVEN)


@pytest.mark.parametrize("name", ["runc:[2:INIT]", "exe", "1234"])
def test_the_name_of_its_first_process_hides_nothing(v2, name):
    container = v2.gpu_container(0).write_pid_file()
    files.write(v2.root / "name", name)
    container.tell("rename")
    assert f"({name})" in (v2.proc / f"{container.process.pid}/stat").read_text()
    assert (v2.once().state(container), container.allowed()) == ("repaired", GIVEN)


@pytest.mark.parametrize("leaf", ["conmon-" + "a" * 64, "b" * 64, "job.slice"])
def test_a_cgroup_with_a_name_that_suggests_something_else(v2, leaf):
    container = v2.gpu_container(0, name=f"/jobs/{leaf}", id="job", bundle=DEFAULT).write_pid_file()
    assert (v2.once().of(container)["name"], container.allowed()) == ("job", GIVEN)


def test_a_task_that_has_ended_does_not_share_the_cgroup_that_another_reuses(bench):
    ended = bench.healthy(0, name="/jobs/slot", id="ended", bundle=DEFAULT).write_pid_file()
    daemon = bench.daemon()
    ended.stop()
    container = bench.gpu_container(0, name="/jobs/slot", id="next", bundle=DEFAULT).write_pid_file()
    container.wait_for(GIVEN)
    assert (daemon.metric("findings", code="shared-cgroup"), bench.once().state(container)) == (0, "ok")


@pytest.mark.parametrize(
    ("state", "namespace"),
    [("run/docker/libcontainerd/containerd", "moby"), ("run/containerd", "moby-100000.100000")],
    ids=["an old Flatcar", "userns-remap"],
)
def test_dockers_bundles_in_other_places(v2, state, namespace):
    bundle = f"{state}/io.containerd.runtime.v2.task/{namespace}/{{id}}"
    container = v2.gpu_container(0, name="/docker/{id}", bundle=bundle)
    entry = v2.once().of(container)
    assert (entry["state"], entry["runtime"]) == ("repaired", "docker")


def test_the_work_of_finding_named_containers_grows_with_their_number(v2, monkeypatch):
    above, calls = registry.Registry._above, []
    monkeypatch.setattr(registry.Registry, "_above", lambda *arguments: calls.append(1) or above(*arguments))
    counts = []
    for numbers in (range(20), range(20, 80)):
        for number in numbers:
            job = v2.cgroup(f"/jobs/job-{number}").start_sleeping()
            job.bundle = v2.root / DEFAULT.format(id=f"job-{number}")
            files.write(job.bundle / "config.json", files.spec(job.name))
            job.write_pid_file()
        calls.clear()
        assert v2.once("job-0", dry_run=True).containers
        counts.append(len(calls))
    assert 0 < counts[1] <= 4 * counts[0]
