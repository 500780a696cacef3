"""Nomad's Docker driver, with a `device "nvidia/gpu"` block."""

from tests.rig import GPUS, devices_of

from .checks import check_loss_and_repair, reload_from
from .nomad import Nomad, shared_folders


def test_a_task_gets_back_the_gpus_that_nomad_reserved(boot):
    rig = boot(debian=13, share=shared_folders(13))
    nomad = Nomad(rig)
    nomad.submit("train", GPUS[1], GPUS[2])
    nomad.submit("web")
    train, web = nomad.container("train"), nomad.container("web")

    given = {train: devices_of(GPUS[1], GPUS[2]), web: set()}
    incidents = check_loss_and_repair(rig, given, reload_from(rig, "upgrade"), "daemon-reload")
    assert incidents[train]["name"] == train.name
    [allocation] = nomad.get("job/train/allocations")
    assert (allocation["ClientStatus"], allocation["TaskStates"]["train"]["Restarts"]) == ("running", 0)
