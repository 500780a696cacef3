"""Brings what a container's cgroup says into its evidence, and keeps the record there up to date.

Each function that returns a bool says whether the evidence has changed.
"""

from reconciler.cgroup.filter import Actual, DeviceFilter
from reconciler.core.inventory import Inventory
from reconciler.reconcile import expected
from reconciler.reconcile.tracked import Tracked


def record(tracked: Tracked, device_filter: DeviceFilter) -> bool:
    """Takes over what an earlier daemon, or a `once` beside this one, has recorded."""
    stored = device_filter.ledger.read()
    is_changed = False
    if stored.held and not tracked.held:
        tracked.held, is_changed = stored.held, True
    if stored.observation is not tracked.stored:
        tracked.stored = stored.observation
        if stored.observation and stored.observation != tracked.observation:
            tracked.observation, is_changed = stored.observation, True
    return is_changed


def rules(tracked: Tracked, actual: Actual, inventory: Inventory) -> bool:
    """Notes the rules that others have put in its filter, at our first sight of it."""
    description = tracked.description
    if tracked.rules is not None or not description or description.problem or not inventory.registered:
        return False
    container = description.container
    majors = {*inventory.majors.values(), *(major for _, major in container.injection.majors)}
    tracked.rules = actual.rule_sets(majors, description.created)
    tracked.has_copies = actual.has_copies
    # Most containers have nothing to do with GPUs, and nothing in their filter says otherwise.
    has_rules = any(each.numbers for each in tracked.rules)
    return (
        has_rules
        or tracked.is_watched
        or bool(tracked.entitlement.source or tracked.site.rule or tracked.awaits)
    )


def save(tracked: Tracked, device_filter: DeviceFilter) -> None:
    if tracked.observation and (tracked.observation is not tracked.stored or tracked.memory.is_unsaved):
        device_filter.ledger.update(observation=tracked.observation)
        tracked.stored = tracked.observation


def held(tracked: Tracked, device_filter: DeviceFilter, actual: Actual, inventory: Inventory) -> bool:
    """Follows the GPUs of a configured cgroup that lists none."""
    rule, entitlement = tracked.site.rule, tracked.entitlement
    is_by_config = entitlement.source == "config" or not (entitlement.source or entitlement.doubt)
    if not rule or rule.gpus is not None or tracked.ignored or not is_by_config or not inventory.gpus:
        return False
    now, is_lasting = expected.seen_to_hold(tracked.held, actual, inventory, tracked.memory.record)
    device_filter.ledger.note_held(now if is_lasting else now & tracked.memory.record.held)
    is_changed, tracked.held = now != tracked.held, now
    return is_changed
