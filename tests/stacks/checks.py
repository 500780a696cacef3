"""The checks that every stack must pass, judged by the kernel.

`given` maps each container to the NVIDIA devices that it should have. A container without a GPU maps to
an empty set. A trigger is a function of no arguments that returns once the cgroups are rewritten.
`config` is TOML for the reconciler, for a stack that needs a setting.
"""

import contextlib

from tests.rig import NVIDIA_DEVICES, paused
from tests.support.container import KMSG, NULL

# Beside NVIDIA's: /dev/mem, fuse, tun, kvm, a DRM node, a GPU that the node lacks, and a MIG capability.
PROBED = NVIDIA_DEVICES | {NULL, KMSG, "1:1", "10:229", "10:200", "10:232", "226:128", "195:7", "511:1"}


def verdicts(containers):
    return {container: container.allowed(PROBED) for container in containers}


def start_another_unit(rig):
    """systemd 257 applies a reload to a container only then."""
    rig.run("systemd-run", "--wait", "--collect", "true")
    rig.settle()


def reload_from(rig, unit):
    """A trigger: the service `unit` asks for a daemon-reload, as a package upgrade does."""

    def trigger():
        rig.run("systemd-run", "--wait", "--collect", f"--unit={unit}", "systemctl", "daemon-reload")
        start_another_unit(rig)

    return trigger


def check_loss_and_repair(rig, given, trigger, kind, *, config="", prevents=True):
    """Checks detection, repair, history, prevention, and that nothing else opened.

    `once` meets the containers only after the first loss, and the daemon repairs the second.
    `kind` is the trigger that the history must name. Returns each container's incident from the daemon.
    """
    at_start = _check_start(given)
    holders = [container for container, devices in given.items() if devices]
    rig.reconciler.configure(config, prevent=False, sweep_interval=3600)

    after_loss = _lose(given, trigger, at_start)
    audit = rig.reconciler.audit()
    assert verdicts(given) == after_loss, "a dry run changed access"
    assert audit.status == 1, audit.findings
    for container in holders:
        entry = audit.of(container)
        assert entry and (entry["state"], entry["needs_reconciler"]) == ("drifted", True), (entry, audit)

    report = rig.reconciler.once()
    assert [report.state(container) for container in holders] == ["repaired"] * len(holders), report
    assert report.status == 0, report.findings
    _check_only_gpus_came_back(given, after_loss)

    daemon = rig.reconciler.start()
    with paused(daemon):
        after_loss = _lose(given, trigger, at_start)
    for container in holders:
        container.wait_for_access(given[container])
    _check_only_gpus_came_back(given, after_loss)
    incidents = {container: _second_incident(rig, container, kind) for container in holders}
    assert daemon.stop() == 0

    if prevents:
        _check_prevention(rig, given, trigger, config)
        _check_only_gpus_came_back(given, after_loss)
    return incidents


def check_quiet(rig, given, *triggers, config=""):
    """No trigger takes the GPUs, and the daemon changes nothing and reports nothing. Returns an audit."""
    at_start = _check_start(given)
    holders = [container for container, devices in given.items() if devices]
    listed = {container: container.unit_devices() for container in given}
    rig.reconciler.configure(config)
    daemon = rig.reconciler.start()
    with _never_denied(given):
        for trigger in triggers:
            trigger()
    report = rig.reconciler.audit()
    assert not daemon.repairs()
    assert daemon.stop() == 0

    assert verdicts(given) == at_start
    assert {container: container.unit_devices() for container in given} == listed
    for container in holders:
        entry = report.of(container)
        assert entry and (entry["state"], entry["at_risk"]) == ("ok", False), (entry, report)
        assert not report.messages(container)
    assert report.status == 0, report.findings
    assert not [each for each in rig.reconciler.history() if any(c.is_entry(each) for c in given)]
    return report


def _check_start(given):
    at_start = verdicts(given)
    assert {container: allowed & NVIDIA_DEVICES for container, allowed in at_start.items()} == given
    assert not any(KMSG in allowed for allowed in at_start.values()), "a container has no device filter"
    return at_start


def _lose(given, trigger, at_start):
    trigger()
    after_loss = verdicts(given)
    for container, devices in given.items():
        assert after_loss[container] <= at_start[container]
        assert not devices or devices - after_loss[container], f"{container.name} lost nothing"
    return after_loss


def _check_only_gpus_came_back(given, after_loss):
    assert verdicts(given) == {container: after_loss[container] | given[container] for container in given}


def _second_incident(rig, container, kind):
    found = []

    def has_both():
        found[:] = filter(container.is_entry, rig.reconciler.history())
        return [incident["state"] for incident in found] == ["repaired", "repaired"]

    container.wait_until(has_both, lambda: f"two repaired incidents of {container.name}; there are {found}")
    assert [incident["trigger"]["kind"] for incident in found] == [kind, kind], found
    return found[1]


def _check_prevention(rig, given, trigger, config):
    """Once systemd knows the devices, the trigger is harmless even with no daemon."""
    rig.reconciler.configure(config, prevent=True)
    report = rig.reconciler.once()
    for container in filter(given.get, given):
        entry = report.of(container)
        assert (entry["at_risk"], entry["needs_reconciler"]) == (False, True), entry
    rig.settle()
    with _never_denied(given):
        trigger()


@contextlib.contextmanager
def _never_denied(given):
    """Watches only the first container with a GPU, because each watcher keeps a processor busy."""
    container = next(filter(given.get, given))
    with container.watching(given[container]) as tally:
        yield
    assert tally.rounds and not tally.denied, f"{container.name} was denied {tally.denied} times"
