"""A Slurm cluster of one node with four GPUs, for the rig and the guest alike."""

SLURM_CONF = """\
ClusterName=rig
SlurmctldHost=rig(127.0.0.1)
SlurmUser=slurm
AuthType=auth/munge
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmdLogFile=/var/log/slurm/slurmd.log
SlurmctldLogFile=/var/log/slurm/slurmctld.log
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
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
FILES = {
    "/etc/slurm/slurm.conf": SLURM_CONF,
    "/etc/slurm/cgroup.conf": "ConstrainDevices=yes\n",
    "/etc/slurm/gres.conf": "Name=gpu File=/dev/nvidia[0-3]\n",
}
