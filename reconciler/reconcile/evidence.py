"""Adds a container's device rules and stored record to its evidence, and keeps that record up to date."""

from reconciler.cgroup.filter import DeviceFilter
from reconciler.core.actual import Actual
from reconciler.core.goal import Goal
from reconciler.core.record import Record
from reconciler.reconcile import expected
from reconciler.reconcile.state import Expectation, Inputs, Result, Seen


def with_record(seen: Seen, record: Record) -> Seen:
    """Merges in what an earlier daemon, or a concurrent `reconciler once`, has recorded."""
    if record.held and not seen.held:
        seen = seen._replace(held=record.held)
    if record.observation is not seen.stored:
        seen = seen._replace(stored=record.observation, observation=record.observation or seen.observation)
    return seen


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
    """Writes the observation to the record on the cgroup, unless it is already there."""
    seen, ledger = result.seen, device_filter.ledger
    if not seen.observation or (seen.observation is seen.stored and not ledger.memory.is_unsaved):
        return result
    ledger.update(observation=seen.observation)
    return result._replace(seen=seen._replace(stored=seen.observation))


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
    ledger.note_held(now if is_lasting else now & ledger.memory.record.held)
    return seen if now == seen.held else seen._replace(held=now)
