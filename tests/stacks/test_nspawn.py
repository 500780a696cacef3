"""systemd-nspawn, whose unit lists the devices."""

import pytest

from tests.rig import GPUS, devices_of
from tests.stacks.checks import check_quiet, reload_from, verdicts
from tests.stacks.system_containers import CONTROL_PATHS, Nspawn

GPU, OTHER_GPU = GPUS[0], GPUS[1]
PATHS = (GPU.path, *CONTROL_PATHS)


@pytest.mark.parametrize("debian", [13, "sid"])
def test_machines_are_found_and_lose_nothing(boot, debian):
    rig = boot(debian=debian)
    nspawn = Nspawn(rig)
    other_paths = (OTHER_GPU.path, *CONTROL_PATHS)
    in_scope = nspawn.run("my-box", PATHS, PATHS)
    in_service = nspawn.start_service("trainer", other_paths, other_paths)
    plain = nspawn.run("plain", (), ())
    given = {in_scope: devices_of(GPU), in_service: devices_of(OTHER_GPU), plain: set()}
    report = check_quiet(
        rig, given, reload_from(rig, "upgrade"), lambda: in_scope.set_property("CPUWeight=200")
    )
    listed = {entry["name"]: (entry["runtime"], set(entry["expected"])) for entry in report.containers}
    assert listed == {each.name: ("systemd-nspawn", given[each]) for each in (in_scope, in_service)}


def test_attaching_a_gpu_is_no_loss_and_a_service_of_any_name_is_found(boot):
    rig = boot(debian="sid")
    nspawn = Nspawn(rig)
    machine = nspawn.run("my-box", (*PATHS, OTHER_GPU.path), PATHS)
    denied = nspawn.start_own_service("jail", PATHS)
    rig.reconciler.configure(sweep_interval=3600)
    daemon = rig.reconciler.start()
    listed = [f"DeviceAllow={entry}" for entry in machine.unit_property("DeviceAllow")]
    for _ in range(5):
        machine.set_property("DeviceAllow=", *listed)
        machine.set_property(f"DeviceAllow={OTHER_GPU.path} rw")
    machine.wait_until(lambda: rig.reconciler.status().state(machine) == "ok", "the daemon to notice")
    assert not rig.reconciler.history("my-box")
    assert not [
        line for line in daemon.log.splitlines() if "=my-box" in line and "code=repair-failed" in line
    ]

    report = rig.reconciler.once()
    assert (report.of(denied)["name"], report.state(denied), denied.allowed()) == ("jail", "failed", set())
    assert "parent-denies" in report.codes(denied)


def test_a_gpu_that_its_unit_stops_listing_is_reported_and_not_granted(boot):
    rig = boot(debian="sid")
    machine = Nspawn(rig).run("my-box", PATHS, PATHS)
    rig.reconciler.configure(sweep_interval=3600)
    daemon = rig.reconciler.start()
    kept = [entry for entry in machine.unit_property("DeviceAllow") if GPU.path not in entry]
    machine.set_property("DeviceAllow=", *(f"DeviceAllow={entry}" for entry in kept))
    after = verdicts([machine])
    assert GPU.number not in after[machine]

    machine.wait_until(lambda: rig.reconciler.status().state(machine) == "unknown", "the daemon to notice")
    report = rig.reconciler.once()
    assert (report.status, report.state(machine)) == (2, "unknown")
    assert GPU.path in report.messages(machine)["node-not-allowed"]
    assert verdicts(after) == after and not daemon.repairs()
