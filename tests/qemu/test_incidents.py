"""The triggers that only a whole guest has: systemd on v1, and a current runc's update through systemd."""

import pytest

from tests.qemu.machine import wait_for
from tests.rig.standins.driver import GPUS

GPU = GPUS[0]


@pytest.mark.parametrize("cgroups", ["v1", "v2"])
def test_each_trigger_is_named(node, record):
    node.docker.start()
    devices, reconciler = node.driver.devices_of(GPU), node.reconciler
    container = node.docker.run_with(GPU)
    node.reload_systemd()
    container.assert_has_only(set())
    reconciler.start(prevent=False)

    known = 0

    def new_kinds():
        """On v1 one rewrite can undo the first repair, so it may leave two incidents."""
        nonlocal known
        container.wait_until_has_only(devices)
        wait_for(
            lambda: reconciler.metric("outage_duration_seconds_count") == reconciler.metric("drift_total"),
            "the incidents",
        )
        incidents = reconciler.history(container.id)
        new, known = incidents[known:], len(incidents)
        record(", ".join(f"{each['trigger']['kind']} (exact: {each['lost_at_is_exact']})" for each in new))
        return new[0]["trigger"]["kind"], {incident["trigger"]["kind"] for incident in new[1:]}

    steps = [
        ("daemon-reload", lambda: None),  # the one from before the daemon started
        ("runtime-update", lambda: node.docker.update(container)),
        ("daemon-reload", node.reload_systemd),
        ("unit-change", lambda: node.run(f"systemctl set-property --runtime {container.unit} TasksMax=500")),
    ]
    for kind, step in steps:
        step()
        first, later = new_kinds()
        assert first == kind and later <= {kind, "unknown"}


@pytest.mark.parametrize("cgroups", ["v1", "v2"])
def test_on_linux_6_1_a_refused_process_is_ended_and_on_v1_it_is_only_inferred(node, cgroups):
    node.docker.start()
    reconciler = node.reconciler
    early = node.docker.run_with(GPU, "--env=GPU_CGROUP_RECONCILER_RESTART=true")
    reconciler.start(prevent=False, dry_run=True)
    node.reload_systemd()
    assert early.allowed(["195:255"]) == set()
    late = int(node.run(f"sleep 3600 >/dev/null 2>&1 & echo $! | tee {early.directory}/cgroup.procs"))
    assert node.reconciler.audit().of(early)["state"] == "drifted"

    reconciler.configure(prevent=False)
    reconciler.reload()
    reconciler.wait_for("outage_duration_seconds_count", 1)
    [incident] = reconciler.history(early.id)
    named = [(each["pid"], each["container_pid"]) for each in incident["processes"]]
    if cgroups == "v1":
        assert (incident["named_by"], named) == ("inference", [(late, None)])
        assert reconciler.metric("signals_total") == 0
    else:
        assert (incident["named_by"], named) == ("observer", [(early.pid, 1)])
        reconciler.wait_for("signals_total", 1, signal="SIGTERM")
        wait_for(lambda: not node.machine.call("find_probe", early.name), "the container to end")
    node.run(f"kill {late} || true")
