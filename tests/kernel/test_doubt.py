"""A container that cannot open its GPU is repaired or reported, and one GPU's trouble stays its own."""

import json

import pytest

from tests.patches import faults, kernels
from tests.support.waiting import wait_until
from tests.workbench import files, shapes, size
from tests.workbench.cgroup import BASE
from tests.workbench.files import BUSES, UUIDS, with_companions

pytestmark = pytest.mark.kernel

FIRST = 2  # the minor of index 0


@pytest.mark.parametrize("recorded", [True, False])
def test_a_gpu_that_leaves_is_named_and_the_others_are_repaired(bench, recorded):
    on_it, both = bench.healthy(FIRST, variable="0"), bench.healthy(0, FIRST, variable="0,1")
    by_spec = bench.container(devices={f"/dev/nvidia{FIRST}": f"195:{FIRST}"}, granted=())
    pod_on_it = bench.healthy(FIRST, make=bench.pod, ids=[UUIDS[FIRST]])
    others = {
        0: bench.healthy(0, variable="1"),
        3: bench.healthy(3, variable="2", make=bench.pod, ids=["2"]),
        1: bench.healthy(1, make=bench.pod, ids=[UUIDS[1]]),
    }
    if recorded:
        bench.once()
    files.remove_gpu(bench.proc, FIRST)
    for container in (on_it, both, by_spec, pod_on_it, *others.values()):
        container.wipe()
    report = bench.once()

    assert report.status == 2
    for minor, container in others.items():
        assert (report.state(container), container.allowed()) == ("repaired", with_companions(minor))
    for container in (on_it, both, by_spec, pod_on_it):
        entry, message = report.of(container), report.messages(container)["gpu-missing"]
        assert (entry["state"], entry["in_doubt"]) == ("unknown", [f"195:{FIRST}"])
        assert f"195:{FIRST}" in entry["expected"]
        assert f"/dev/nvidia{FIRST}" in message
        assert (UUIDS[FIRST] in message) == recorded
    assert both.allowed() == with_companions(0)

    files.load_driver(bench.proc)
    assert (bench.once().status, both.allowed()) == (0, with_companions(0, FIRST))


def test_a_privileged_agent_is_not_in_doubt_when_a_gpu_or_the_driver_leaves(bench):
    nodes = [{"path": f"/dev/nvidia{m}", "type": "c", "major": 195, "minor": m} for m in (0, FIRST, 7)]
    agent = bench.container(wipe=False)
    spec = json.loads(files.spec(agent.name, rules=[{"allow": True, "access": "rwm"}]))
    spec["linux"]["devices"] = nodes
    files.write(agent.bundle / "config.json", json.dumps(spec))
    assert bench.once().of(agent)["expected"] == ["195:0", f"195:{FIRST}"]
    files.remove_gpu(bench.proc, FIRST)
    assert bench.once().state(agent) == "ok"
    files.unload_driver(bench.proc)
    assert bench.once().status == 0


def test_a_gpu_that_is_new_to_the_daemon_is_looked_for_at_once(bench):
    files.remove_gpu(bench.proc, 0)
    bench.daemon()
    files.load_driver(bench.proc)
    bench.healthy(0).wipe().wait_for(with_companions(0))


def test_an_index_keeps_its_gpu_when_another_leaves(bench, nvml):
    bench.configure('[[cgroups]]\nmatch = "/job"\ngpus = ["1"]', paths={"nvml_library": nvml})
    job = bench.cgroup("/job").wipe().start()
    pod = bench.healthy(0, 1, 2, 3, variable="all", make=bench.pod, ids=["1"])
    bench.once()
    bench.configure('[[cgroups]]\nmatch = "/job"\ngpus = ["1"]')
    files.remove_gpu(bench.proc, FIRST)
    job.wipe(), pod.wipe()
    bench.once()
    assert job.allowed() == pod.allowed() == with_companions(3)  # the stand-in NVML's index 1


@pytest.mark.parametrize("gpus", ["", 'gpus = ["all"]', 'gpus = ["nvidia0", "nvidia2"]'])
def test_a_configured_cgroup_that_loses_one_of_its_gpus(bench, gpus):
    bench.configure(f'[[cgroups]]\nmatch = "/job"\n{gpus}')
    job = bench.cgroup("/job").wipe([*BASE, *shapes.allow("195:0", "195:2")]).start()
    bench.once()
    files.remove_gpu(bench.proc, 2)
    job.wipe()
    report = bench.once()
    assert (report.status, report.state(job)) == (2, "unknown")
    assert job.allowed(["195:0", "195:2"]) == {"195:0"}


@pytest.mark.parametrize("fault", ["empty", "EIO"])
def test_a_gpu_that_cannot_be_read_is_the_only_one_in_doubt(bench, fault):
    on_it, other = (
        bench.healthy(FIRST).wipe(),
        bench.healthy(0, variable="1", make=bench.pod, ids=["1"]).wipe(),
    )
    if fault == "empty":
        files.write(bench.proc / f"driver/nvidia/gpus/{BUSES[FIRST]}/information", "")
    patch = faults.information_fails(BUSES[FIRST]) if fault == "EIO" else ()
    daemon = bench.daemon(patch=patch)
    other.wait_for(with_companions(0))
    assert (daemon.metric('containers{state="unknown"}'), daemon.metric('findings{code="gpu-missing"}')) == (
        1,
        1,
    )
    result = bench.cli("once", "--output", "json", patch=patch)
    [message] = [f["message"] for f in json.loads(result.stdout)["findings"] if f["container"] == on_it.id]
    assert (result.returncode, BUSES[FIRST] in message, "None" in result.stdout) == (2, True, False)
    assert on_it.allowed() == with_companions()
    bench.cli("once", on_it.id, "--trust-mounts", patch=patch)
    assert on_it.allowed() == with_companions(FIRST)


def test_a_minor_that_passes_to_another_gpu_is_taken_back(bench):
    container = bench.healthy(0).wipe()
    bench.once()
    for minor, other in ((0, 1), (1, 0)):
        text = f"GPU UUID: {UUIDS[other]}\nDevice Minor: {minor}\n"
        files.write(bench.proc / f"driver/nvidia/gpus/{BUSES[other]}/information", text)
    report = bench.once()
    assert (report.status, container.allowed()) == (2, with_companions())
    assert UUIDS[0] in report.messages(container)["gpu-missing"]


def test_a_gpu_that_a_migration_replaced_waits_for_the_operator(bench):
    container = bench.healthy(0)
    bench.once()
    files.load_driver(bench.proc, uuids=[uuid.replace("a1b2", "ffff") for uuid in UUIDS])
    container.wipe()
    assert (bench.once().state(container), container.allowed()) == ("unknown", with_companions())
    bench.once(container.id, trust_mounts=True)
    assert (bench.once().state(container), container.allowed()) == ("ok", with_companions(0))


@pytest.mark.parametrize("registered", [{}, {"nvidia": 195}], ids=["unloaded", "files-gone"])
def test_with_no_driver_a_container_that_has_nodes_is_unknown(bench, registered):
    pod, plain = bench.healthy(0, make=bench.pod, ids=[UUIDS[0]]).wipe(), bench.container()
    files.unload_driver(bench.proc)
    files.register(bench.proc, registered)
    report = bench.once()
    assert (report.status, report.state(pod), report.state(plain)) == (2, "unknown", None)
    assert "no GPU to lose" not in bench.cli("explain", pod.id).stdout


def test_a_first_process_among_many_empty_cgroups(bench):
    container = bench.healthy(0)
    container.stop()
    children = [container.child(f"child{number}") for number in range(601)]
    last = [path.name for path in container.path.iterdir() if path.is_dir()][-1]
    init = next(child for child in children if child.path.name == last).start(bench.hook_mounts(0))
    if container.version == 1:
        bench.once()
        container.deny(*with_companions(0))
    else:
        container.wipe()
    assert (bench.once().state(container), init.allowed()) == ("repaired", with_companions(0))


def test_more_cgroups_than_we_search_is_unknown(bench):
    container = bench.healthy(0)
    for number in range(2100):
        (container.path / f"child{number}").mkdir()
    assert bench.once().state(container) == ("unknown" if container.version == 1 else "ok")
    container.stop()
    report = bench.once()
    assert (report.status, list(report.messages(container))) == (2, ["too-many-cgroups"])


def test_a_first_process_whose_main_thread_has_exited(bench):
    container = bench.healthy(0).tell("thread").wipe()
    stat = bench.proc / f"{container.process.pid}/stat"
    wait_until(lambda: ") Z " in stat.read_text(), "the main thread to exit")
    assert (bench.once().state(container), container.allowed()) == ("repaired", with_companions(0))


def test_a_job_that_ends_while_it_is_read_is_no_error(bench):
    container = bench.healthy(0)
    result = bench.cli("once", "--output", "json", patch=faults.processes_exit_while_read())
    assert (result.returncode, container.id in result.stdout) == (0, False)


def test_more_containers_than_descriptors(bench):
    count, limit = size((100, 64), (1500, 1024))
    containers = [bench.sleeper(devices={"/dev/nvidia0": "195:0"}) for _ in range(count)]
    patch = kernels.descriptors_limited(limit)
    report = json.loads(bench.cli("once", "--output", "json", patch=patch).stdout)
    assert [entry["state"] for entry in report["containers"]] == ["repaired"] * count

    daemon = bench.daemon(patch=patch)
    assert daemon.metric('containers{state="ok"}') == count
    for container in containers:
        container.wipe()
    daemon.wait_for('containers{state="repaired"}', count)
    assert all(bench.cgroup(each.name).start().allowed() == {"195:0"} for each in containers[:: count // 10])
