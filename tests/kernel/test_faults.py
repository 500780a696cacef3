"""With each fault the daemon keeps running and repairing, shows the trouble, and recovers unaided."""

import contextlib
import itertools
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.patches import faults, kernels
from tests.support.waiting import wait_until
from tests.workbench import files, shapes
from tests.workbench.cgroup import BASE, NVIDIA
from tests.workbench.files import UUIDS, with_companions

pytestmark = pytest.mark.kernel


def repaired(container, minor):
    wait_until(lambda: container.allowed() == with_companions(minor), "the repair")


def wipe_and_see_repaired(container, minor):
    container.wipe()
    repaired(container, minor)


def make_huge(path):
    with open(path, "w") as file:
        file.truncate(1 << 32)


CHECKPOINT_FAULTS = {
    "cut short": lambda path: files.write(path, path.read_bytes()[:100]),
    "empty": lambda path: files.write(path, b""),
    "binary": lambda path: files.write(path, bytes(range(256)) * 9),
    "nested": lambda path: files.write(path, '{"Data":' + "[" * 50_000),
    "huge": make_huge,
    "deleted": lambda path: path.unlink(),
    "directory removed": lambda path: shutil.rmtree(path.parent.parent),
}


def test_checkpoint_faults(v2):
    known = v2.pod([UUIDS[0]])
    daemon = v2.daemon()
    for name, fault in CHECKPOINT_FAULTS.items():
        print(name)
        fault(v2.checkpoint)
        daemon.wait_for('source_up{source="checkpoint"}', 0)
        wipe_and_see_repaired(known, 0)
        # Its variable would give it every GPU, if the checkpoint's silence were believed.
        new = v2.pod(env=["NVIDIA_VISIBLE_DEVICES=all"], hook=True, mounted=v2.hook_mounts(0, 1, 2, 3))
        daemon.wait_for('containers{state="unknown"}', 1)
        assert new.allowed() == set()

        v2.entries.clear()  # a kubelet that lost the file forgets the running pods
        v2.allocate(files.entry(new.uid, [UUIDS[1]]))
        daemon.wait_for('source_up{source="checkpoint"}', 1)
        repaired(new, 1)
        wipe_and_see_repaired(known, 0)
        new.remove()


def test_an_unreadable_source_makes_only_its_dependants_unknown(bench):
    pod, broken, plain = bench.pod([UUIDS[0]]), bench.gpu_container(1), bench.gpu_container(2)
    files.write(bench.checkpoint, "{")
    files.write(broken.bundle / "config.json", "[]")
    report = bench.once()
    assert [report.state(each) for each in (pod, broken, plain)] == ["unknown", "unknown", "repaired"]
    assert (report.status, pod.allowed(), broken.allowed()) == (2, set(), set())


def test_an_unreadable_gpu_shows_as_a_source_that_is_down(v2):
    v2.configure(sweep_interval=0.2)
    container = v2.gpu_container(0)
    daemon = v2.daemon()
    files.write(v2.proc / f"driver/nvidia/gpus/{files.BUSES[1]}/information", "")
    daemon.wait_for('source_up{source="driver"}', 0)
    wipe_and_see_repaired(container, 0)
    assert v2.once().status == 2
    files.load_driver(v2.proc)
    daemon.wait_for('source_up{source="driver"}', 1)


def test_a_driver_that_hangs_holds_up_no_command(v2):
    v2.configure(source_timeout=0.2)
    container = v2.gpu_container(0)
    result = v2.cli("once", patch=faults.driver_hangs())
    assert (result.returncode, "files timed out" in result.stdout, container.allowed()) == (2, True, set())


def test_inotify_overflow(bench):
    container = bench.gpu_container(0)
    daemon = bench.daemon()
    daemon.process.send_signal(signal.SIGSTOP)
    noise = container.path.with_name("noise")
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 2 + 10):
        noise.mkdir()
        noise.rmdir()
    container.wipe()
    late = bench.gpu_container(1)
    daemon.process.send_signal(signal.SIGCONT)
    repaired(container, 0)
    repaired(late, 1)
    assert daemon.metric("inotify_overflows_total") == 1


def test_exhausted_watches(bench, tmp_path):
    flag = tmp_path / "exhausted"
    daemon = bench.daemon(patch=faults.watches_limited(flag))
    flag.touch()
    container = bench.gpu_container(0)
    daemon.wait_for('source_up{source="inotify"}', 0)
    wipe_and_see_repaired(container, 0)
    flag.unlink()
    daemon.wait_for('source_up{source="inotify"}', 1)
    for _ in range(3):
        wipe_and_see_repaired(container, 0)


def test_a_cgroup_recreated_in_mid_repair_gets_nothing(bench):
    container, other = bench.gpu_container(0), bench.gpu_container(1, name="/later/{id}")
    other.remove()
    daemon = bench.daemon("--dry-run")
    daemon.kill()
    daemon = bench.spawn(patch=faults.signal_before_write(1, signal.SIGSTOP))
    wait_until(lambda: ") T " in Path(f"/proc/{daemon.process.pid}/stat").read_text(), "the first write")
    container.remove()
    successor = bench.container(id=container.id)
    daemon.send_signal(signal.SIGCONT)
    repaired(bench.gpu_container(1), 1)
    assert (successor.allowed(), daemon.running) == (set(), True)


def test_a_reused_pid_lends_no_evidence(bench):
    holder = bench.gpu_container(0)
    asker = bench.container(env=["NVIDIA_VISIBLE_DEVICES=all"], hook=True)
    files.write(asker.bundle / "init.pid", str(holder.process.pid))
    bench.once()
    assert (holder.allowed(), asker.allowed()) == (with_companions(0), set())


@pytest.mark.parametrize("keeps_cgroup", [False, True])
def test_a_container_replaced_under_the_same_id_gets_its_own_gpu(bench, keeps_cgroup):
    first = bench.gpu_container(0)
    bench.daemon()
    repaired(first, 0)
    if keeps_cgroup:
        first.stop()
    else:
        first.remove()
    second = bench.gpu_container(1, id=first.id)
    wipe_and_see_repaired(second, 1)


@pytest.mark.parametrize(
    ("version", "kernel"),
    [("v1", ()), ("v2", ()), ("v2", kernels.without_replace())],
    ids=["v1", "v2", "no-replace"],
)
def test_sigkill_before_every_write(request, version, kernel):
    bench = request.getfixturevalue(version)
    every = [*NVIDIA, "1:3", "1:5", "1:9"]
    for step in itertools.count(1):
        container = bench.gpu_container(0)
        bench.once()
        container.wipe(shapes.allow("1:3", "1:9"))
        if version == "v2":
            judged = container
            container.attach(shapes.runc(shapes.allow("1:3", "1:5", "1:9")))
        else:
            bench.once()
            judged = container.child("worker").start()
            bench.once()
            container.deny(*with_companions(0))
        before, wanted = judged.allowed(every), {"1:3", "1:9", *with_companions(0)}

        result = bench.cli("once", patch=kernel + faults.signal_before_write(step, signal.SIGKILL))
        assert before <= judged.allowed(every) <= wanted
        assert bench.once().status == 0
        assert judged.allowed(every) == wanted
        assert version == "v1" or len(container.programs()) == 2
        judged.stop()
        container.remove()
        if result.returncode != -signal.SIGKILL:
            break
    print(f"\nkilled at {step - 1} steps")
    assert step > 5


@pytest.mark.parametrize("kernel", [(), kernels.without_replace()], ids=["replace", "no-replace"])
def test_two_daemons_and_once_do_not_fight(bench, kernel):
    container = bench.gpu_container(0)
    witness = bench.cgroup(container.name).start()
    daemons = [bench.daemon(patch=kernel) for _ in range(2)]
    with witness.watching(["195:1", "1:9"]) as seen:
        for _ in range(20):
            container.wipe()
            bench.once()
            repaired(container, 0)
            time.sleep(0.02)  # a slower pace than a fight's
    assert seen["allowed"] == 0
    wait_until(lambda: container.version == 1 or len(container.programs()) == 1, "one program")
    settled = container.filter()
    assert (bench.once().state(container), container.filter()) == ("ok", settled)
    assert [daemon.metric("containers_fighting") for daemon in daemons] == [0, 0]


def test_a_fight_is_reported_and_backed_off(bench):
    container = bench.gpu_container(0)
    daemon = bench.daemon()
    stop, wipes = threading.Event(), itertools.count()

    def undo():
        while not stop.wait(0.002):
            with contextlib.suppress(OSError):
                container.wipe()
            next(wipes)

    writer = threading.Thread(target=undo)
    writer.start()
    try:
        daemon.wait_for("containers_fighting", 1)
        repairs, start = daemon.metric("repair_duration_seconds_count"), next(wipes)
        time.sleep(1)
        assert daemon.metric("repair_duration_seconds_count") - repairs < (next(wipes) - start) / 4
    finally:
        stop.set()
        writer.join()
    assert "code=repair-fight" in daemon.log
    repaired(container, 0)
    daemon.wait_for("containers_fighting", 0)
    assert daemon.metric("fights_total") >= 1


def test_a_v1_writer_that_never_pauses_cannot_put_a_repair_off(v1):
    container = v1.gpu_container(0)
    v1.daemon()
    loop = f"f = open('{container.path}/devices.deny', 'wb', 0)\nwhile True: f.write(b'c 7:7 rwm')"
    with subprocess.Popen([sys.executable, "-c", loop]) as writer:
        try:
            wipe_and_see_repaired(container, 0)
        finally:
            writer.kill()


def test_wipes_tens_of_milliseconds_apart_are_no_fight(bench):
    container = bench.gpu_container(0)
    daemon = bench.daemon()
    for _ in range(40):
        wipe_and_see_repaired(container, 0)
        time.sleep(0.02)
    assert daemon.metric("fights_total") == 0


def test_slow_and_numerous_scrapers_stop_nothing(v2):
    container = v2.gpu_container(0)
    daemon = v2.daemon()
    port = daemon.port
    with contextlib.ExitStack() as stack:
        for request in (b"", b"GET /met", b"GET /metrics HTTP/1.1\r\n\r\n", b"\xff" * 20_000) * 75:
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(request)
        wipe_and_see_repaired(container, 0)
        assert daemon.get("/healthz") == daemon.get("/readyz") == "ok\n"
    assert daemon.request("/repair")[0] == 404


def test_a_port_in_use_is_explained_and_taken_when_free(v2):
    container = v2.gpu_container(0)
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        v2.configure(listen=f"127.0.0.1:{port}")
        daemon = v2.daemon()
        assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in daemon.log
        wipe_and_see_repaired(container, 0)
    assert daemon.port == port


def test_sighup_applies_a_good_config_and_refuses_a_bad_one(v2):
    container = v2.gpu_container(0)
    v2.configure(dry_run=True)
    daemon = v2.daemon()
    assert (daemon.metric('containers{state="drifted"}'), container.allowed()) == (1, set())
    v2.configure()
    daemon.process.send_signal(signal.SIGHUP)
    repaired(container, 0)

    v2.configure(grant="everything")
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_for('config_reloads_total{result="refused"}', 1)
    assert "grant: should be 'exact' or 'major'" in daemon.log
    wipe_and_see_repaired(container, 0)

    task = v2.cgroup("/job").wipe([*BASE, *shapes.allow("195:1")]).start()
    v2.configure('[[cgroups]]\nmatch = "/job"', paths={"checkpoint": v2.root / "moved"})
    daemon.process.send_signal(signal.SIGHUP)
    repaired(task, 1)
    wipe_and_see_repaired(container, 0)
    daemon.process.terminate()
    assert daemon.process.wait() == 0
