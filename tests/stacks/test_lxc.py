"""LXC as Proxmox configures it, and Incus."""

import pytest

from tests.rig import CONTROL, GPUS, MODESET, UVM, UVM_TOOLS, devices_of, wait_until
from tests.stacks.checks import check_quiet, reload_from, verdicts
from tests.stacks.system_containers import CONTROL_PATHS, Incus, Lxc
from tests.support.needs import on

GPU, OTHER_GPU = GPUS[0], GPUS[1]
LAST_BOOTS_UVM = "c 507:* rwm"
RELEASES = [on(1, 1, 13, id="lxc6-v1"), on(2, 2, "sid", id="lxc7-v2")]


def run_with_stale_uvm(lxc, name, **options):
    rules = (f"c {GPU.number} rwm", f"c {CONTROL} rwm", LAST_BOOTS_UVM)
    return lxc.run(name, rules, (GPU.path, *CONTROL_PATHS), **options)


def test_a_correct_config_loses_nothing_and_we_stay_quiet(boot):
    rig = boot(debian=13)
    lxc = Lxc(rig)
    guest = lxc.run("101", ("c 195:* rwm", "c 508:* rwm"), (GPU.path, *CONTROL_PATHS), as_proxmox=True)
    plain = lxc.run("web")
    given = {guest: devices_of(*GPUS) | {MODESET}, plain: set()}
    report = check_quiet(rig, given, reload_from(rig, "upgrade"), config="repair_lxc = true")
    entry = report.of(guest)
    # Its rule allows every GPU, but it has a node for only one.
    assert (entry["name"], entry["runtime"], set(entry["expected"])) == ("101", "lxc", devices_of(GPU))
    assert not report.of(plain)


@pytest.mark.parametrize(("version", "debian"), RELEASES)
def test_a_stale_uvm_major_is_reported_and_one_setting_mends_it(boot, version, debian):
    rig = boot(version, debian=debian)
    lxc = Lxc(rig)
    # On v1, lxc-cgroup cannot allow a device under Proxmox's layout.
    guest = run_with_stale_uvm(lxc, "101", as_proxmox=version == 2)
    no_gpu = lxc.run("web", (LAST_BOOTS_UVM,), CONTROL_PATHS)
    no_uvm = lxc.run("video", (f"c {GPU.number} rwm", f"c {CONTROL} rwm"), (GPU.path, "/dev/nvidiactl"))
    before = verdicts([guest, no_gpu, no_uvm])

    report = rig.reconciler.once()
    assert (report.status, report.state(guest), report.state(no_uvm)) == (2, "unknown", "ok")
    assert "/dev/nvidia-uvm" in report.messages(guest)["node-not-allowed"]
    rig.reconciler.configure(repair_lxc=True, grant="major")
    assert rig.reconciler.audit().state(guest) == "drifted"
    assert verdicts(before) == before

    assert rig.reconciler.once().state(guest) == "repaired"
    assert verdicts(before) == before | {guest: before[guest] | {UVM, UVM_TOOLS}}
    [incident] = rig.reconciler.history("101")
    assert incident["state"] == "repaired"

    # LXC can still change its rules, both ways and more than once.
    for _ in range(2):
        lxc.change(guest, "allow", f"c {OTHER_GPU.number} rwm")
        assert guest.allowed() == devices_of(GPU, OTHER_GPU)
        lxc.change(guest, "deny", f"c {OTHER_GPU.number} rwm")
        rig.reconciler.once()
        assert guest.allowed() == devices_of(GPU)

    # Our grants end with the GPU that they were for.
    lxc.change(guest, "deny", f"c {GPU.number} rwm")
    report = rig.reconciler.once()
    assert (report.state(guest), guest.allowed()) == ("ignored", {CONTROL})


def test_our_grants_make_us_needed_and_end_with_the_setting(boot):
    rig = boot(debian="sid")
    lxc = Lxc(rig)
    guest = run_with_stale_uvm(lxc, "trainer", below="/gpu")
    denying = lxc.run("denying", (), (GPU.path, *CONTROL_PATHS), config=("allow = a", "deny = c 508:* rwm"))
    rig.reconciler.configure(repair_lxc=True)
    report = rig.reconciler.once()
    entry = report.of(guest)
    assert (entry["state"], entry["at_risk"], entry["needs_reconciler"]) == ("repaired", False, True)
    assert (report.state(denying), denying.allowed({UVM})) == ("unknown", set())

    rig.reconciler.configure(f'[[cgroups]]\nmatch = "{denying.id}"\ngpus = ["{GPU.uuid}"]')
    report = rig.reconciler.once()
    assert (report.state(guest), guest.allowed()) == ("unknown", {GPU.number, CONTROL})
    assert "devices.deny" in report.messages(denying)["repair-failed"]


@pytest.mark.cgroup_v1
def test_proxmoxs_inner_cgroup_is_repaired_and_judged_on_v1(boot):
    rig = boot(1, debian=13)
    lxc = Lxc(rig)
    guest = run_with_stale_uvm(lxc, "101", as_proxmox=True)
    rig.reconciler.configure(repair_lxc=True)
    assert (rig.reconciler.once().state(guest), guest.allowed()) == ("repaired", devices_of(GPU))
    lxc.change(guest, "deny", f"c {GPU.number} rwm")
    report = rig.reconciler.once()
    assert (report.state(guest), guest.allowed()) == ("ignored", {CONTROL})
    assert GPU.path in report.messages(guest)["node-not-allowed"]


def test_the_daemon_mends_a_container_as_it_starts_and_follows_the_uvm_major(boot):
    rig = boot(debian="sid")
    rig.reconciler.configure(repair_lxc=True, sweep_interval=3600)
    daemon = rig.reconciler.start()
    guest = run_with_stale_uvm(Lxc(rig), "101")
    guest.wait_for_access(devices_of(GPU))
    assert daemon.stop() == 0

    rig.load_driver(uvm_major=505)
    report = rig.reconciler.once()
    assert guest.allowed({UVM, UVM_TOOLS, "505:0", "505:1"}) == {"505:0", "505:1"}
    assert "stale-container-node" in report.codes(guest)


def test_a_cgroups_entry_is_served_through_lxc_and_undoes_no_detachment(boot):
    rig = boot(debian=13)
    lxc = Lxc(rig)
    guest = run_with_stale_uvm(lxc, "101")
    lxc.change(guest, "allow", f"c {OTHER_GPU.number} rwm")
    rig.reconciler.configure('[[cgroups]]\nmatch = "/lxc.payload.*"')
    assert rig.reconciler.once().state(guest) == "repaired"
    lxc.change(guest, "deny", f"c {OTHER_GPU.number} rwm")
    assert rig.reconciler.once().state(guest) == "ok"
    assert guest.allowed() == devices_of(GPU)


def test_a_gpu_that_incus_detaches_stays_detached(boot):
    rig = boot(debian="sid")
    incus = Incus(rig)
    guest = incus.run("trainer", GPU, OTHER_GPU)
    given = guest.allowed()
    assert given >= devices_of(GPU, OTHER_GPU)
    check_quiet(rig, {guest: given}, reload_from(rig, "upgrade"), config="repair_lxc = true")

    rig.reconciler.configure(repair_lxc=True, sweep_interval=0.2)
    daemon = rig.reconciler.start()

    def wait_until_expected(devices):
        def expected():
            entry = rig.reconciler.status().of(guest)
            return set(entry["expected"]) if entry else set()

        wait_until(lambda: expected() == devices, f"the daemon to expect {sorted(devices)}")

    incus.detach("trainer", OTHER_GPU)
    wait_until_expected(devices_of(GPU))
    assert guest.allowed() == given - {OTHER_GPU.number}
    incus.detach("trainer", GPU)
    wait_until_expected(set())
    assert guest.allowed() == set()
    incus.attach("trainer", OTHER_GPU)
    wait_until_expected(devices_of(OTHER_GPU))
    assert guest.allowed() == given - {GPU.number}
    assert not daemon.repairs() and not rig.reconciler.history()
