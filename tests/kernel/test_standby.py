"""A pod and the host's service on one node: one of them repairs, and the other writes nothing."""

import fcntl
import json
import os

from tests.support.daemon import paused
from tests.support.waiting import wait_until
from tests.workbench.files import with_companions

AS_POD = "[kubernetes]\ndefer_to_host = true"
RECORD = "trusted.gpu-cgroup-reconciler.record"


def start(bench, name, tables="", **keys):
    """A daemon with a config file of its own."""
    bench.config = bench.root / f"{name}.toml"
    bench.configure(tables, **keys)
    return bench.daemon()


def answering(bench, asker):
    """Where the daemon runs whose full report `status` shows, with the config of the host or of the pod."""
    bench.config = bench.root / f"{asker}.toml"
    report = json.loads(bench.cli("status", "--output=json").stdout or "{}")
    return report.get("detail") == "full" and report["daemon"]["runs_in"]


def test_the_host_repairs_and_the_pod_takes_over_when_it_dies(bench):
    container = bench.healthy(0)
    host = start(bench, "host")
    # Were both at work, each would undo the other's grant.
    pod = start(bench, "pod", AS_POD, grant="major")
    assert (pod.metric("standby"), pod.metric("findings", code="standby"), host.metric("standby")) == (
        1,
        1,
        0,
    )

    with paused(host):
        container.wipe()
        newcomer = bench.healthy(1)
        pod.wait_for("containers", 1, state="drifted")
        pod.wait_for("containers", 1, state="ok")
        assert (container.allowed(), os.listxattr(newcomer.path), bench.history()) == (set(), [], [])
    pod.wait_for("containers", 2, state="ok")
    assert (container.allowed(), host.repairs(), pod.repairs()) == (with_companions(0), 1, 0)
    bench.history.wait_for("repaired")

    bench.configure(AS_POD)
    pod.reload()
    host.kill()
    container.wipe()
    pod.wait_for_repairs(1)
    assert (container.allowed(), pod.metric("standby"), pod.metric("dry_run")) == (with_companions(0), 0, 0)
    bench.history.wait_for("repaired", "repaired")


def test_a_pod_that_takes_over_reads_the_record_again(bench):
    host = start(bench, "host")
    pod = start(bench, "pod", AS_POD)
    with paused(host):
        container = bench.healthy(0, 1).erase()
        bench.set_toolkit()
        pod.wait_until(lambda: container.id[:12] in pod.log, "the pod to see the container")
    bench.once(container.id, trust_mounts=True)
    assert bench.cli("release", container.id, "nvidia1").returncode == 0
    stored = json.loads(os.getxattr(container.path, RECORD))

    host.kill()
    pod.wait_for("standby", 0)
    container.wipe().wait_for(with_companions(0))
    now = json.loads(os.getxattr(container.path, RECORD))
    assert now["observation"]["vouched"] and (now["filter"], now["released"]) == (
        stored["filter"],
        stored["released"],
    )


def test_a_pod_that_came_first_gives_way_and_status_shows_the_daemon_that_works(v2):
    container = v2.healthy(0)
    pod = start(v2, "pod", AS_POD)
    assert pod.metric("standby") == 0
    host = start(v2, "host", prevent=False, listen="")
    pod.wait_for("standby", 1)

    wait_until(lambda: answering(v2, "pod") == "host", "the host's daemon to answer for the pod")
    container.wipe()
    wait_until(lambda: "restored its devices" in host.log, "the host's repair")
    assert pod.repairs() == 0


def test_a_host_that_only_observes_leaves_the_work_to_the_pod(v2):
    container = v2.healthy(0)
    host = start(v2, "host", dry_run=True)
    pod = start(v2, "pod", AS_POD)
    container.wipe()
    pod.wait_for_repairs(1)
    wait_until(lambda: (answering(v2, "pod"), answering(v2, "host")) == ("pod", "host"), "each to answer")
    v2.configure()
    host.reload()
    pod.wait_for("standby", 1)


def test_of_two_pods_the_first_works(v2):
    first, second = start(v2, "first", AS_POD), start(v2, "second", AS_POD)
    assert (first.metric("standby"), second.metric("standby")) == (0, 1)
    first.stop()
    second.wait_for("standby", 0)


def test_the_locks_that_any_user_can_take_stop_no_repair(bench):
    container = bench.healthy(0)
    [top] = bench.tops.values()
    with open(top / "cgroup.procs") as readable:
        fcntl.lockf(readable, fcntl.LOCK_SH)
        fcntl.flock(readable, fcntl.LOCK_EX)
        pod = start(bench, "pod", AS_POD)
        container.wipe()
        pod.wait_for_repairs(1)
        assert "standby" not in pod.log
