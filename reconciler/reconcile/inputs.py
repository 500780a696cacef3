"""Collects what the sources have said about one container."""

from reconciler.reconcile.state import Inputs
from reconciler.reconcile.tracked import Tracked
from reconciler.sources import pods
from reconciler.sources.checkpoint import Allocations
from reconciler.sources.host import Host


def inputs_of(tracked: Tracked, host: Host, *, trust_mounts: bool = False) -> Inputs:
    """For a container that has been described."""
    state, node = tracked.state, host.facts
    container = state.container
    assert state.description
    assert container
    # Read in this order, since a thread may be replacing the checkpoint.
    is_current = host.files.read_at >= tracked.found_at
    allocations = host.files.checkpoint.value or Allocations()
    pod, init, listed_at = container.pod, state.description.init, host.driver.instances_listed_at
    is_unnamed = container.runtime == "docker" and not state.answers.docker
    can_ask_docker = is_unnamed and (host.has_docker or bool(tracked.memory.record.docker))
    uid = pods.uid_in(container.cgroup) if can_ask_docker else None
    may_be_in_gpu_pod = uid is not None and (
        "checkpoint" in node.down or any(pod_uid == uid for pod_uid, _ in allocations)
    )
    return Inputs(
        site=tracked.site,
        description=state.description,
        answers=state.answers,
        node=node,
        listed=allocations.get((pod.uid, pod.container)) if pod else None,
        is_checkpoint_current=is_current or not pod,
        can_ask_docker=can_ask_docker,
        may_be_in_gpu_pod=may_be_in_gpu_pod,
        systemd_lifted=state.unit.is_lifted,
        trust_mounts=trust_mounts,
        is_mig_current=bool(node.inventory.mig_instances and init and init.started_by < listed_at),
    )
