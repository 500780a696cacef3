"""Checks that several stacks share. `given` maps each container to the NVIDIA devices that it should have."""

from tests.qemu.machine import wait_for


def incidents_of(node, container, count):
    """Waits until the history has that many ended incidents of the container, and no other."""
    found = []

    def has_them():
        found[:] = filter(container.is_entry, node.reconciler.history())
        return len(found) == count and all(incident["restored_at"] for incident in found)

    wait_for(has_them, lambda: f"{count} incidents of {container.name}; there are {found}", 120)
    return found


def triggers_of(node, container, count):
    return [incident["trigger"]["kind"] for incident in incidents_of(node, container, count)]


def check_quiet(node, given, *triggers):
    """No trigger takes a device, and the daemon changes and reports nothing. Returns an audit."""

    def state():
        return {container: (container.filter(), container.unit_devices()) for container in given}

    before = state()
    node.reconciler.start()
    for trigger in triggers:
        trigger()
        for container, devices in given.items():
            container.assert_has_only(devices)
    assert (node.reconciler.metric("drift_total"), node.reconciler.repairs()) == (0, 0)
    node.reconciler.stop()
    assert state() == before

    report = node.reconciler.audit()
    for container, devices in given.items():
        entry = report.of(container)
        assert (entry["state"], set(entry["expected"])) == ("ok", devices)
        assert (entry["at_risk"], entry["needs_reconciler"], report.codes(container)) == (False, False, set())
    assert not [each for each in node.reconciler.history() if any(c.is_entry(each) for c in given)]
    return report
