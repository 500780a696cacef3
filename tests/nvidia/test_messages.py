"""What NVIDIA's libraries say, open and leave behind when the kernel refuses them a node."""

import signal

import pytest

from tests.e2e.steps import reload, repair_once
from tests.rig import CONTROL, GPUS, UVM

from .workload import ALLOWED, GPU, REFUSED

CALLS = ("nvmlInit", "cuInit", "cudaGetDeviceCount")
CONTROL_NODE, UVM_NODE = "/dev/nvidiactl", "/dev/nvidia-uvm"
NO_DEVICE = 100, "no CUDA-capable device is detected"


def said(result):
    return result.code, result.message


def test_a_reload_gives_the_known_messages_and_a_repair_ends_them(rig, start):
    workload = start()

    def check_allowed():
        smi = workload.nvidia_smi()
        assert smi.code == 9 and "couldn't communicate with the NVIDIA driver" in smi.message
        nvml, cuda, runtime = results = [workload.caller().call(name) for name in CALLS]
        assert said(nvml) == (9, "Driver Not Loaded")
        # CUDA says the same of a missing driver as of a refusal.
        assert (cuda.code, said(runtime)) == (100, NO_DEVICE)
        assert all(result.was_allowed for result in results)

    check_allowed()
    reload(rig)
    for arguments in ((), ("-L",)):
        assert said(workload.nvidia_smi(*arguments)) == (255, "Failed to initialize NVML: Unknown Error")
    nvml, cuda, runtime = results = [workload.caller().call(name) for name in CALLS]
    assert (said(nvml), cuda.code, said(runtime)) == ((999, "Unknown Error"), 100, NO_DEVICE)
    for result in results:
        assert (result.opens, result.held) == ({CONTROL_NODE: REFUSED}, [])
    repair_once(rig)
    check_allowed()


def test_without_nvidiactl_no_other_node_is_tried(start):
    workload = start(answers=[GPU])
    workload.refuse_only(CONTROL)
    assert said(workload.nvidia_smi()) == (255, "Failed to initialize NVML: Unknown Error")
    results = [workload.caller().call(name) for name in CALLS]
    assert [result.code for result in results] == [999, 100, 100]
    assert [result.opens for result in results] == [{CONTROL_NODE: REFUSED}] * 3


def test_without_uvm_nvml_is_refused_but_works_and_cuda_fails(start):
    workload = start(answers=[GPU])
    workload.refuse_only(UVM)
    smi = workload.nvidia_smi()
    assert smi.code == 0 and "Stand-in GPU" in smi.message
    assert smi.opens == {CONTROL_NODE: ALLOWED, GPU.path: ALLOWED, UVM_NODE: REFUSED}

    cuda = workload.caller().call("cuInit")
    assert (cuda.code, cuda.opens, cuda.held) == (999, {CONTROL_NODE: ALLOWED, UVM_NODE: REFUSED}, [])

    # So a descriptor of the GPU does not show that a process's CUDA works.
    both = workload.caller()
    assert both.call("nvmlInit").code == 0
    runtime = both.call("cudaGetDeviceCount")
    assert (said(runtime), runtime.held) == ((999, "unknown error"), [GPU.path, CONTROL_NODE])


def test_without_the_gpus_node_there_are_no_devices(start):
    workload = start(answers=[GPU])
    assert "Stand-in GPU" in workload.nvidia_smi("-L").message
    workload.refuse_only(GPU.number)
    assert said(workload.nvidia_smi()) == (6, "No devices were found")
    assert said(workload.nvidia_smi("-L")) == (0, "No devices found.")

    monitor = workload.caller()
    nvml, cuda, runtime = monitor.call("nvmlInit"), *(workload.caller().call(name) for name in CALLS[1:])
    for result in (nvml, cuda, runtime):
        assert result.opens == {CONTROL_NODE: ALLOWED, UVM_NODE: ALLOWED, GPU.path: REFUSED}
    assert (nvml.code, nvml.held) == (0, [UVM_NODE, CONTROL_NODE])
    # The shim's GPU is of no use to CUDA, which therefore says this even when the node opens.
    assert (cuda.code, said(runtime), runtime.held) == (100, NO_DEVICE, [])

    # NVML did start, so starting it again does not look for the GPU.
    workload.container.set_property(f"DeviceAllow=/dev/char/{GPU.number} rw")
    assert monitor.call("nvmlInit").opens == {}
    assert GPU.path in workload.caller().call("nvmlInit").held


def test_only_the_cuda_runtime_keeps_its_first_error(rig, start):
    workload = start()
    callers = {name: workload.caller() for name in CALLS}
    reload(rig)
    assert all(caller.call(name).was_refused for name, caller in callers.items())
    repair_once(rig)
    nvml, cuda, runtime = (caller.call(name) for name, caller in callers.items())
    assert nvml.was_allowed and cuda.was_allowed
    assert (said(runtime), runtime.opens) == (NO_DEVICE, {})


def test_the_cuda_runtime_stays_broken_in_a_process_that_opens_the_device_later(rig, start):
    workload = start(answers=[GPU])
    caller = workload.caller()
    workload.refuse_only(UVM)
    assert caller.call("cudaGetDeviceCount").code == 999
    repair_once(rig)
    assert caller.call("cuInit").was_allowed and caller.call("nvmlInit").was_allowed
    runtime = caller.call("cudaGetDeviceCount")
    assert (runtime.code, runtime.opens, GPU.path in runtime.held) == (999, {}, True)


@pytest.mark.parametrize("name", ["cuInit", "cudaGetDeviceCount"])
def test_from_550_an_attempt_leaves_a_cuda_thread(rig, start, driver, name):
    workload = start()
    allowed = workload.caller().call(name)
    caller = workload.caller()
    reload(rig)
    assert caller.call("nvmlInit").threads == {}
    refused, again = caller.call(name), caller.call(name)
    for result in (allowed, refused, again):
        assert [thread[:4] for thread in result.threads.values()] == ["cuda"] * driver.leaves_a_thread
    # The thread stays, so its start dates only the first attempt.
    assert again.threads.keys() == refused.threads.keys()


@pytest.mark.parametrize("makes_nodes", [True, False])
def test_a_healthy_container_is_refused_the_other_gpus_if_the_libraries_make_nodes(rig, start, makes_nodes):
    workload = start(answers=GPUS)
    inside = ("docker", "exec", workload.container.id)
    if not makes_nodes:
        # As NVIDIA's real hook does. The stand-in leaves the file out.
        rig.run(*inside, "sh", "-c", "echo 'ModifyDeviceFiles: 0' >/proc/driver/nvidia/params")
    others = {gpu.path for gpu in GPUS if gpu != GPU and makes_nodes}
    for name in CALLS:
        opens = workload.caller().call(name).opens
        assert {path for path, answer in opens.items() if answer == REFUSED} == others
    assert set(rig.output(*inside, "sh", "-c", "ls /dev/nvidia[0-9]").split()) == {GPU.path, *others}


@pytest.mark.parametrize("user", [0, 1000])
def test_only_a_process_that_is_not_root_runs_nvidia_modprobe(rig, start, user):
    rig.write("/usr/bin/nvidia-modprobe", '#!/bin/sh\necho "$@" >>/dev/shm/runs\n', 0o755)
    workload = start(f"--user={user}")
    reload(rig)
    for name in CALLS:
        assert workload.caller().call(name).was_refused
        runs = rig.docker("exec", workload.container.id, "sh", "-c", "cat /dev/shm/runs; : >/dev/shm/runs")
        assert ("-c=255" in runs) == (user != 0)


def test_a_refused_worker_recovers_only_by_a_restart(rig, start):
    workload = start()
    reload(rig)
    worker, bystander = workload.worker("cudaGetDeviceCount"), workload.bystander()
    assert worker.first.was_refused
    repair_once(rig)
    assert not worker.call("cudaGetDeviceCount").was_allowed
    rig.run("kill", "-TERM", worker.pid)
    assert worker.wait_for_restart() == 128 + signal.SIGTERM
    assert worker.first.was_allowed and worker.pid and bystander.pid
