"""Docker Compose, with each of its ways to ask for a GPU."""

import json

from tests.rig import GPUS, MODESET, devices_of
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
