"""How CUDA reads CUDA_VISIBLE_DEVICES, in a container with two of the node's three GPUs."""

import pytest

from reconciler.core.inventory import Gpu, Inventory
from reconciler.doctor.visible import hidden_gpus

GPUS = tuple(Gpu("", minor, uuid) for minor, uuid in enumerate(("gpu-aa11", "gpu-aa22", "gpu-bb33")))
OWN = {gpu.node for gpu in GPUS[:2]}


def judge(value, gpus=GPUS):
    return hidden_gpus("it", value, OWN, Inventory(loaded=True, gpus=gpus))


@pytest.mark.parametrize(
    "value", ["0", "1,0", " 0, 1", "0,", "1,-1,0", "0,1,2,3", "1gpu", "GPU-aa11", "GPU-aa2,GPU-aa1"]
)
def test_a_value_that_works(value):
    assert judge(value) is None


@pytest.mark.parametrize("value", ["", "-1", "-1,0"])
def test_hiding_every_gpu_on_purpose_is_no_warning(value):
    assert (judge(value).severity, judge(value).message.endswith("CUDA sees no GPU")) == ("info", True)


@pytest.mark.parametrize(
    ("value", "effect"),
    [
        *((value, "sees none of") for value in ("2", "2,0", "all", '"0,1"', "GPU-bb33", "GPU-aa", "MIG-1")),
        ("9" * 4096, "sees none of"),
        ("0,2,1", "sees 1 of the container's 2"),
        ("GPU-aa11,GPU-bb33", "sees 1 of the container's 2"),
        ("0,0", "twice"),
    ],
    ids=lambda value: value[:20],
)
def test_a_value_that_hides_gpus(value, effect):
    finding = judge(value)
    assert (finding.severity, effect in finding.message, len(finding.message) < 400) == (
        "warning",
        True,
        True,
    )


def test_a_uuid_is_not_judged_while_the_driver_does_not_tell_one():
    assert judge("GPU-cc44", (GPUS[0], GPUS[1]._replace(uuid=""))) is None
