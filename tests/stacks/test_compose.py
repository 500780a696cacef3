"""Docker Compose, with each of its ways to ask for a GPU."""

import json

from tests.e2e.steps import reload, start_daemon
from tests.rig import GPUS, MODESET, devices_of, paused
from tests.rig.engines import IMAGE, SLEEP

from .checks import check_loss_and_repair, reload_from


def reserving(**device):
    return {"deploy": {"resources": {"reservations": {"devices": [{"capabilities": ["gpu"], **device}]}}}}


# Each service, with the devices that it gets.
BY_HOOK = {
    "ids": (reserving(driver="nvidia", device_ids=[GPUS[2].uuid]), devices_of(GPUS[2])),
    "count": (reserving(count=2), devices_of(*GPUS[:2])),
    "gpus": ({"gpus": "all"}, devices_of(*GPUS)),
    "runtime": ({"runtime": "nvidia", "environment": {"NVIDIA_VISIBLE_DEVICES": "3"}}, devices_of(GPUS[3])),
    "web": ({}, set()),
}
BY_CDI = {"cdi": (reserving(driver="cdi", device_ids=["nvidia.com/gpu=1"]), devices_of(GPUS[1]) | {MODESET})}


def up(rig, services):
    """Returns each container, with its devices."""
    common = {"image": IMAGE, "pull_policy": "never", "command": SLEEP, "network_mode": "host"}
    project = {"services": {name: common | settings for name, (settings, _) in services.items()}}
    rig.write("/srv/ml/compose.yaml", json.dumps(project))
    rig.docker("compose", "--project-directory=/srv/ml", "up", "--detach")
    return {rig.docker.container(f"ml-{name}-1"): devices for name, (_, devices) in services.items()}


def test_each_service_gets_back_what_it_was_given(boot):
    rig = boot(debian="sid")
    rig.toolkit.generate_cdi_spec()
    given = up(rig, BY_HOOK | BY_CDI)
    by_cdi, its_devices = given.popitem()

    incidents = check_loss_and_repair(rig, given, reload_from(rig, "upgrade"), "daemon-reload")
    assert [incident["name"] for incident in incidents.values()] == [each.name for each in incidents]

    by_cdi.assert_has_only(its_devices)
    assert not rig.reconciler.history(by_cdi.name)
    entry = rig.reconciler.audit().of(by_cdi)
    assert (entry["state"], entry["needs_reconciler"]) == ("ok", False)


def test_a_service_that_asks_for_it_is_restarted_after_it_was_refused(boot):
    rig = boot(debian="sid")
    script = "trap 'exit 143' TERM; until [ -e /go ]; do sleep 0.1; done; "
    script += "true </dev/nvidiactl; sleep 86400 & wait"
    settings = {"command": ["sh", "-c", script], "restart": "on-failure", "gpus": "all"}
    [container] = up(rig, {"job": (settings | {"labels": {"gpu-cgroup-reconciler/restart": "true"}}, None)})
    container.close()
    daemon = start_daemon(rig)
    with paused(daemon):
        reload(rig)
        rig.docker("exec", container.id, "touch", "/go")
        rig.wait_until(lambda: "not permitted" in rig.sh(f"docker logs {container.id} 2>&1"), "the refusal")
    # With no driver, an open that the cgroup allows finds no device.
    rig.wait_until(lambda: "No such device" in rig.sh(f"docker logs {container.id} 2>&1"), "the second start")
    assert rig.docker("inspect", "--format={{.RestartCount}}", container.id).strip() == "1"
    assert daemon.metric("signals_total") == 1
