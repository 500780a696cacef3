"""The Docker, containerd, runc and systemd of Debian 13 and sid, with the hook and with Docker's own CDI."""

import time
from functools import partial

from reconciler.incidents.cause import RELOAD_TIME
from tests.e2e.steps import LONG, reexec, reload, repair_once, set_property, start_daemon
from tests.e2e.test_incidents import start_process
from tests.rig import GPUS, MODESET, devices_of
from tests.rig.engines import Docker
from tests.support.engines import HOOK
from tests.support.history import pids

from .checks import check_loss_and_repair, check_quiet, reload_from, start_another_unit
from .toolkits import on_toolkits


def test_docker_28_with_the_hook(boot):
    rig = boot(debian="sid")
    by_flag = rig.docker.run(f"--gpus=device={GPUS[0].uuid}")
    by_runtime = rig.docker.run("--runtime=nvidia", "--env=NVIDIA_VISIBLE_DEVICES=1,2")
    given = {by_flag: devices_of(GPUS[0]), by_runtime: devices_of(*GPUS[1:3]), rig.docker.run(): set()}

    incidents = check_loss_and_repair(rig, given, reload_from(rig, "upgrade"), "daemon-reload")
    assert {incident["trigger"]["caller"] for incident in incidents.values()} == {"upgrade.service"}

    container = rig.docker.run("--gpus=device=3")
    daemon = start_daemon(rig)
    for count, trigger in enumerate((set_property, reexec), 1):
        trigger(rig, container)
        daemon.wait_for_repairs(count)
    container.assert_has_only(devices_of(GPUS[3]))
    changed, reexecuted = rig.reconciler.history.wait_for("repaired", "repaired", of=[container.name])
    assert changed["trigger"]["detail"] == "CPUWeight was set on the container's unit"
    assert reexecuted["trigger"]["detail"].startswith("systemd was re-executed by systemctl (PID ")
    assert "may apply" not in reexecuted["trigger"]["detail"]


@on_toolkits("1.17", "1.20")
def test_docker_28_loses_nothing_that_it_gave_through_cdi(boot, toolkit):
    rig = boot(debian="sid", toolkit=toolkit)
    rig.toolkit.generate_cdi_spec()
    container = rig.docker.run(f"--device=nvidia.com/gpu={GPUS[2].uuid}")
    # runc 1.1.3 to 1.1.6 told systemd of a device only if /dev/char had a link to it.
    assert not rig.path("/dev/char").exists()

    triggers = (partial(trigger, rig, container) for trigger in (reload, reexec, set_property))
    report = check_quiet(rig, {container: devices_of(GPUS[2]) | {MODESET}}, *triggers)
    assert report.of(container)["needs_reconciler"] is False
    assert "permanent fix none needed" in " ".join(rig.reconciler("doctor").stdout.split())


def test_systemd_257_applies_a_reload_only_when_another_unit_starts(boot):
    rig = boot(debian=13)
    rig.toolkit.generate_cdi_spec()
    rig.docker = Docker(rig, rig.containerd, {"features": {"cdi": True}})
    container, by_cdi = rig.docker.run("--gpus=device=0"), rig.docker.run("--device=nvidia.com/gpu=1")
    reload(rig)
    container.assert_has_only(devices_of(GPUS[0]))
    healthy = start_process(rig, container, 1001)
    reload(rig)
    start_another_unit(rig)
    assert (container.allowed(), by_cdi.allowed()) == (set(), devices_of(GPUS[1]) | {MODESET})
    hurt = start_process(rig, container, 1002)

    report = repair_once(rig)
    assert [report.of(each)["needs_reconciler"] for each in (container, by_cdi)] == [True, False]
    [incident] = rig.reconciler.history()
    assert incident["trigger"]["kind"] == "daemon-reload"
    assert (pids(incident["processes"]), healthy in pids(incident["possible_processes"])) == ({hurt}, True)

    start_daemon(rig)
    reload(rig)
    time.sleep(RELOAD_TIME + 1 if LONG else 0)
    start_another_unit(rig)
    container.wait_for_access(devices_of(GPUS[0]))
    trigger = rig.reconciler.history.wait_for("repaired", "repaired")[1]["trigger"]
    assert (trigger["kind"], trigger["caller"]) == ("daemon-reload", "init.scope")
    assert "only when another unit starts or stops" in trigger["detail"]


def test_once_repairs_a_loss_that_its_own_prevention_sets_off(boot):
    """On systemd 257 a call about one unit applies an earlier reload to the whole slice."""
    rig = boot(debian=13)
    protected, exposed = (rig.docker.run(f"--gpus=device={index}") for index in (0, 1))
    # Telling systemd would end this grant, so its unit is left alone.
    grant = f"import runpy; runpy.run_path({HOOK!r})['grant_v2']({exposed.directory!r}, [(120, 0)])"
    rig.run("python3", "-c", grant)
    reload(rig)

    report = rig.reconciler.once()
    assert (report.state(protected), report.state(exposed)) == ("ok", "repaired")
    protected.assert_has_only(devices_of(GPUS[0]))
    exposed.assert_has_only(devices_of(GPUS[1]))
