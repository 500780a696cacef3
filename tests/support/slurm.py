"""A Slurm cluster of one node with four GPUs, and its checks, for the rig and the guest alike."""

import re
import shlex

from .container import NodeContainer

# In Slurm's order, which is that of their minors.
GPUS = [f"195:{minor}" for minor in range(4)]

SLURM_CONF = """\
ClusterName=rig
SlurmctldHost=rig(127.0.0.1)
SlurmUser=slurm
AuthType=auth/munge
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmdLogFile=/var/log/slurm/slurmd.log
SlurmctldLogFile=/var/log/slurm/slurmctld.log
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
MessageTimeout=60
MpiDefault=none
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PropagateResourceLimits=NONE
ReturnToService=2
GresTypes=gpu
NodeName=rig NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:4
PartitionName=all Nodes=rig Default=YES State=UP
"""
# It says who it is and what Slurm gave it, and then sleeps.
TASK = """\
#!/bin/sh
echo "$$ $SLURM_JOB_ID ${SLURM_STEP_GPUS-$SLURM_JOB_GPUS}" >"/tmp/$1.draft"
mv "/tmp/$1.draft" "/tmp/$1.task"
exec sleep 86400
"""
# Run in a task's cgroup, it prints the minors of the GPUs that the cgroup does not deny.
PROBE = """
echo $$ >"$1/cgroup.procs"
for minor in 0 1 2 3; do
    (true <>/dev/nvidia$minor) 2>&1 | grep -q 'not permitted' || echo $minor
done
"""


class Task(NodeContainer):
    """A process of a job. A report's entry for it is that of its job."""

    def __init__(self, node, name):
        path = f"/tmp/{name}.task"
        said = node.wait_until(lambda: node.execute("cat", path).stdout, f"Slurm to start {name}")
        pid, self.job, *gpus = said.split()
        super().__init__(node, name, pid)
        self.allocated = {GPUS[int(index)] for index in re.findall(r"\d", "".join(gpus))}
        self.id = self.cgroup.partition("/step_")[0]

    def allowed(self, numbers=None):
        minors = self.node.sh(PROBE, self.directory)
        return {GPUS[int(minor)] for minor in minors.split()}


class Cluster:
    """The caller starts Slurm's daemons."""

    def __init__(self, node):
        self.node = node
        node.write("/etc/slurm/slurm.conf", SLURM_CONF)
        node.write("/etc/slurm/cgroup.conf", f"CgroupPlugin=cgroup/v{node.version}\nConstrainDevices=yes\n")
        node.write("/etc/slurm/gres.conf", "Name=gpu File=/dev/nvidia[0-3]\n")
        node.write("/usr/local/bin/task", TASK)
        # Slurm resolves no name on a host whose only address is 127.0.0.1.
        node.sh("chmod 755 /usr/local/bin/task; busybox ip address add 127.0.0.2/8 dev lo")

    def submit(self, options, script):
        self.node.sh(f"cd /tmp; sbatch {options} --wrap {shlex.quote(script)}")

    def start_jobs(self):
        """A job with two GPUs, its step with one of them, a job with one GPU, and a job with none."""
        self.submit("--gres=gpu:2", "srun --gres=gpu:1 task step & task pair")
        self.submit("--gres=gpu:1", "task single")
        self.submit("", "task none")
        tasks = [Task(self.node, name) for name in ("pair", "step", "single", "none")]
        assert [len(task.allocated) for task in tasks] == [2, 1, 1, 0]
        return tasks


def check_jobs_keep_just_their_gpus(tasks, reconciler):
    """Each job is listed with the GPUs that Slurm gave it, and no task can open another."""
    pair, _, single, none = tasks
    report = reconciler.once()
    assert {task.name: task.allowed() for task in tasks} == {task.name: task.allocated for task in tasks}
    for job in (pair, single):
        entry = report.of(job)
        assert entry, (job.id, report)
        assert (entry["state"], set(entry["expected"]) & set(GPUS)) == ("ok", job.allocated)
        assert not entry["at_risk"] and not report.messages(job)
    assert (report.status, report.of(none), len(report.containers)) == (0, None, 2)
    return report
