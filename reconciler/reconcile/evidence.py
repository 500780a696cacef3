"""Adds a container's device rules and stored record to its evidence, and keeps that record up to date."""

import os

from reconciler.cgroup.filter import DeviceFilter
from reconciler.cgroup.ledger import Ledger
from reconciler.core.actual import Actual
from reconciler.core.devices import Driver
from reconciler.core.goal import Goal
from reconciler.core.record import Record
from reconciler.reconcile import expected
from reconciler.reconcile.state import Expectation, Inputs, Result, Seen
from reconciler.sources import bundle
from reconciler.sources.describe import with_docker


def with_stored(seen: Seen, inputs: Inputs, ledger: Ledger) -> Seen:
    return _with_pod_allocations(with_record(seen, ledger.read()), inputs, ledger)


def with_record(seen: Seen, record: Record) -> Seen:
    """Merges in what an earlier daemon, or a concurrent `reconciler once`, has recorded."""
    if record.held and not seen.held:
        seen = seen._replace(held=record.held)
    if record.imported and seen.rules is None and not record.observation:
        grants = (*record.filter, *record.unit)
        seen = seen._replace(first_grants=frozenset(grant for grant in grants if grant.driver == Driver.UVM))
    if record.observation is not seen.stored:
        seen = seen._replace(stored=record.observation, observation=record.observation or seen.observation)
    if record.access is not seen.stored_access:
        seen = seen._replace(stored_access=record.access, access=record.access)
    return seen


def _with_pod_allocations(seen: Seen, inputs: Inputs, ledger: Ledger) -> Seen:
    """Reads what an earlier run of the container was allocated, once we know its pod."""
    if seen.pod_allocations is not None:
        return seen
    if place := _place_in_pod(inputs):
        return seen._replace(pod_allocations=ledger.pod_allocations(*place))
    return seen if inputs.can_ask_docker else seen._replace(pod_allocations=())


def _place_in_pod(inputs: Inputs) -> tuple[str, str] | None:
    """The path from the container's cgroup to its pod's, and the container's name there."""
    container = with_docker(inputs.description.container, inputs.answers.docker)
    if not (pod := container.pod):
        return None
    # A cgroupfs runtime under a kubelet that uses systemd has the pod's slice only in the cgroup's name.
    cgroup = bundle.cgroup_named(os.path.basename(container.cgroup)) or container.cgroup
    return os.path.relpath(os.path.dirname(cgroup), container.cgroup), pod.container


def with_rules(seen: Seen, inputs: Inputs, device_filter: DeviceFilter) -> Seen:
    """Notes the rules that others added to the device filter, the first time that we read it.

    On cgroup v1 the hook's rules disappear with the first loss, so this never waits for a slow source.
    """
    description, inventory = inputs.description, inputs.node.inventory
    if seen.rules is not None or description.problem or not inventory.registered:
        return seen
    majors = {*inventory.majors.values(), *(major for _, major in description.container.injection.majors)}
    return seen._replace(rules=device_filter.read(Goal()).rule_sets(majors, description.created))


def decided(result: Result, inputs: Inputs, seen: Seen) -> Result:
    """Returns the result with its expectation recomputed, if the evidence has changed."""
    if seen is result.seen and inputs == result.inputs:
        return result
    expectation, seen = expected.expect(inputs, seen)
    is_same = expectation == result.expectation
    has_same_config = result.inputs is not None and inputs.node.config is result.inputs.node.config
    return result._replace(
        inputs=inputs,
        seen=seen,
        expectation=expectation,
        is_met=result.is_met and is_same,
        revision=result.revision + (expectation.goal != result.expectation.goal or not has_same_config),
    )


def saved(result: Result, device_filter: DeviceFilter) -> Result:
    """Writes what we have seen to the record on the cgroup, unless it is already there."""
    seen, ledger = result.seen, device_filter.ledger
    recorded = ledger.latest().docker
    docker = (result.inputs and result.inputs.answers.docker) or recorded
    is_stored = seen.observation is seen.stored and seen.access is seen.stored_access and docker == recorded
    if not (seen.observation or seen.held) or (is_stored and not ledger.memory.is_unsaved):
        return result
    if ledger.read().access is not seen.stored_access:
        return result  # `reconciler release` has just written, so the next check starts from that
    ledger.update(observation=seen.observation, access=seen.access, docker=docker)
    allocations = seen.observation and seen.observation.allocations
    place = _place_in_pod(result.inputs) if result.inputs and allocations != seen.pod_allocations else None
    if allocations and place:
        ledger.keep_for_pod(*place, allocations)
        seen = seen._replace(pod_allocations=allocations)
    return result._replace(seen=seen._replace(stored=seen.observation, stored_access=seen.access))


def follows_owners_rules(inputs: Inputs, expectation: Expectation) -> bool:
    """Whether the rules that the cgroup's owner wrote define its devices.

    They do under a manager such as Slurm, and for a [[cgroups]] entry that lists no GPUs.
    """
    if inputs.description.manager:
        return True
    rule, entitlement = inputs.site.rule, expectation.entitlement
    if not rule or rule.gpus is not None or expectation.ignored or not inputs.node.inventory.gpus:
        return False
    return entitlement.source == "config" or not (entitlement.source or entitlement.doubt)


def with_owners_rules(seen: Seen, inputs: Inputs, device_filter: DeviceFilter, actual: Actual) -> Seen:
    ledger, inventory = device_filter.ledger, inputs.node.inventory
    if inputs.description.manager:
        declared = expected.declared_in(actual, inventory, ledger.memory.record)
        return seen if declared == seen.declared else seen._replace(declared=declared)
    now, is_lasting = expected.seen_to_hold(
        seen.held, actual, inventory, ledger.memory.record, follows_owner=bool(inputs.description.lxc_name)
    )
    ledger.update(held=now if is_lasting else now & ledger.memory.record.held)
    return seen if now == seen.held else seen._replace(held=now)
