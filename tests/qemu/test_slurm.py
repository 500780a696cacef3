"""Slurm with ConstrainDevices, under its own systemd units."""

import pytest

from tests.qemu.machine import wait_for
from tests.support.slurm import Cluster, check_jobs_keep_just_their_gpus


def on(debian, cgroups, version):
    return pytest.param(cgroups, marks=pytest.mark.debian(debian), id=f"{version}-{cgroups}")


@pytest.mark.own_boot
@pytest.mark.parametrize("cgroups", [on(13, "v2", "24.11"), on("sid", "v2", "26.05")])
def test_no_trigger_takes_a_jobs_gpus_and_none_is_granted(node, record):
    cluster = Cluster(node.machine)
    node.run("systemctl start munge slurmctld slurmd || { cat /var/log/slurm/*.log; exit 1; }")
    node.reconciler.start()
    tasks = pair, *_ = cluster.start_jobs()
    record(f"{node.run('slurmd -V').strip()}; a job's cgroup is {pair.id}")

    node.reload_systemd()
    node.run("systemctl restart slurmd")
    report = check_jobs_keep_just_their_gpus(tasks, node.reconciler)
    assert report.of(pair)["runtime"] == "slurm"
    assert node.reconciler.status().of(pair)["expected"] == report.of(pair)["expected"]
    assert not node.reconciler.repairs() and not node.reconciler.history()

    # Only a policy above the jobs can take their GPUs, and that is not ours to change.
    scope = pair.id.split("/")[2]
    node.run(f"systemctl set-property --runtime {scope} DevicePolicy=closed")
    wait_for(lambda: "parent-denies" in node.reconciler.status().codes(pair), "the daemon to report the loss")
    assert pair.allowed() == set()
    node.run(f"systemctl set-property --runtime {scope} DevicePolicy=auto")
    wait_for(lambda: pair.allowed() == pair.allocated, "systemd to lift the policy")
    check_jobs_keep_just_their_gpus(tasks, node.reconciler)
    assert [incident["id"] for incident in node.reconciler.history(pair.id)] == [pair.id]
