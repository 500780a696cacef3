"""A loss is repaired exactly, by `once` and by the daemon, and a dry run changes nothing."""


def damaged(site):
    container, devices = site.gpu_container()
    container.assert_has_only(devices)
    lose(site, container, devices)
    return container, devices


def lose(site, container, devices):
    site.wipes[0](container)
    assert container.allowed(devices) == set()


def written(container):
    """All that the reconciler ever changes."""
    return container.filter(), container.attributes(), container.unit_devices()


def test_once_audits_repairs_and_then_has_nothing_to_do(site):
    bystander = site.plain_container()
    container, devices = damaged(site)
    wiped, untouched = written(container), written(bystander)

    audit = site.once(dry_run=True)
    entry = audit.of(container)
    assert (audit.status, entry["state"], set(entry["missing"])) == (1, "drifted", devices)
    assert entry["cgroup"] == container.cgroup
    assert (written(container), container.allowed(devices)) == (wiped, set())

    repair = site.once(prevent=False)
    entry = repair.of(container)
    assert (repair.status, entry["state"], entry["missing"]) == (0, "repaired", [])
    assert set(entry["restored"]) == devices
    container.assert_has_only(devices)
    repaired = written(container)

    again = site.once(prevent=False)
    assert (again.status, again.state(container), again.of(bystander)) == (0, "ok", None)
    assert (written(container), written(bystander)) == (repaired, untouched)
    bystander.assert_has_only(set())


def test_a_dry_run_daemon_only_observes(site):
    container, devices = site.gpu_container()
    listed = container.unit_devices()
    daemon = site.start(dry_run=True)
    lose(site, container, devices)
    wiped = container.filter()
    daemon.wait_for("containers", 1, state="drifted")
    assert daemon.metric("repairs_total") == 0
    assert daemon.stop() == 0
    # The attributes are left out, because this daemon does keep the record.
    assert (container.filter(), container.unit_devices()) == (wiped, listed)
    assert container.allowed(devices) == set()


def test_the_daemon_repairs_each_loss_and_decides_alike_after_a_kill(site):
    container, devices = damaged(site)
    listed = container.unit_devices()
    first = site.start(prevent=False)
    container.wait_until_has_only(devices)
    for count, wipe in enumerate(site.wipes, 1):
        first.wait_for_repairs(count)
        before = first.repairs()
        wipe(container)
        first.wait_for_repairs(before + 1)
        container.wait_until_has_only(devices)
    assert (first.repairs("failed"), container.unit_devices()) == (0, listed)

    first.kill()
    container.assert_has_only(devices)
    left = written(container)
    second = site.start(prevent=False)
    assert (second.metric("containers", state="ok"), second.repairs()) == (1, 0)
    assert written(container) == left

    site.wipes[0](container)
    second.wait_for_repairs(1)
    container.wait_until_has_only(devices)
    assert second.stop() == 0
    container.assert_has_only(devices)
