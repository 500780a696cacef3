"""Slurm 24.11 on cgroup v1. On v2 it refuses a hybrid host, so that runs in the guest."""

import pytest

from tests.rig import wait_until
from tests.support.slurm import Cluster, check_jobs_keep_just_their_gpus


@pytest.mark.cgroup_v1
def test_jobs_are_found_and_a_gpu_that_slurm_withholds_is_never_granted(boot):
    rig = boot(1, debian=13)
    cluster = Cluster(rig)
    rig.sh("install -d -o munge /run/munge; setpriv --reuid=munge --regid=munge --clear-groups munged")
    rig.spawn("setpriv", "--reuid=slurm", "--regid=slurm", "--clear-groups", "slurmctld", "-D")
    rig.spawn("slurmd", "-D")
    rig.reconciler.configure(sweep_interval=3600)
    daemon = rig.reconciler.start()

    tasks = pair, _, single, none = cluster.start_jobs()
    report = check_jobs_keep_just_their_gpus(tasks, rig.reconciler)
    assert (report.of(pair)["name"], report.of(pair)["runtime"]) == (f"job_{pair.job}", "slurm")

    def seen_by_daemon():
        return {entry["id"]: entry["expected"] for entry in rig.reconciler.status().containers}

    wanted = {entry["id"]: entry["expected"] for entry in report.containers}
    wait_until(lambda: seen_by_daemon() == wanted, "the daemon to see the jobs as `once` does")
    rig.sh(f"scancel {single.job}")
    wait_until(lambda: seen_by_daemon().keys() == {pair.id}, "the cancelled job to leave the report")
    assert f"container=job_{none.job} " not in daemon.log, "it was judged before Slurm had restricted it"
    assert not daemon.repairs() and not rig.reconciler.history()
