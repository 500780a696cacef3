"""Faults around Slurm, LXC and named bundles that the real ones, in tests/stacks, cannot be made to show."""

import contextlib
import os
import select
import socket
import struct
import threading
import time

import pytest

from reconciler.cgroup import lxc
from tests.support.waiting import PATIENCE
from tests.workbench import files, shapes
from tests.workbench.bench import CONTAINERD
from tests.workbench.cgroup import BASE
from tests.workbench.files import CONTROL, with_companions

NOBODY = 65534


def system_container(bench, cgroup, allowed, minors=(0,)):
    mounts = [(*mount, "plain") for mount in bench.hook_mounts(*minors)]
    return bench.cgroup(cgroup).create([*BASE, *shapes.allow(*sorted(allowed))]).start(mounts)


def test_a_policy_above_a_job_is_reported_and_left_alone(v2):
    scope = v2.cgroup("/system.slice/node1_slurmstepd.scope")
    job = scope.child("job_7")
    job.attach(shapes.lxc([shapes.Rule("c", 195, minor, allow=False) for minor in (1, 2, 3)], default=True))
    job.start()
    scope.child("system").start()
    assert [entry["name"] for entry in v2.once().containers] == ["job_7"]

    scope.wipe()
    before = job.filter(), scope.filter()
    report = v2.once()
    assert (report.state(job), set(report.of(job)["missing"])) == ("failed", with_companions(0))
    assert "parent-denies" in report.codes(job)
    assert (job.filter(), scope.filter(), job.attributes()) == (*before, [])
    assert v2.cli("once").returncode == 1
    assert [len(v2.history(name)) for name in ("job_7", job.name)] == [1, 1]


def test_a_tenant_cannot_name_a_cgroup_into_a_system_container(bench):
    bench.configure(repair_lxc=True)
    tenant = bench.container(wipe=False)
    inside = system_container(bench, f"{tenant.name}/lxc.payload.a", {"195:0", CONTROL})
    assert (bench.once().of(inside), inside.allowed()) == (None, {"195:0", CONTROL})


def test_a_gpu_that_leaves_the_node_is_named(bench):
    guest = system_container(bench, "/lxc.payload.a", with_companions(0))
    assert bench.once().state(guest) == "ok"
    files.remove_gpu(bench.proc, 0)
    report = bench.once()
    assert report.state(guest) == "unknown"
    assert "/dev/nvidia0" in report.messages(guest)["gpu-missing"]


def test_repair_lxc_never_adds_a_gpu_and_spares_an_excluded_container(bench):
    bench.configure(repair_lxc=True, exclude=["spared"])
    guest, spared = (
        system_container(bench, f"/lxc.payload.{name}", {"195:0", CONTROL}, minors=(0, 1))
        for name in ("guest", "spared")
    )
    report = bench.once()
    assert (report.state(guest), guest.allowed()) == ("repaired", with_companions(0))
    assert "/dev/nvidia1" in report.messages(guest)["node-not-allowed"]
    assert (report.state(spared), spared.allowed()) == ("ignored", {"195:0", CONTROL})


@contextlib.contextmanager
def false_monitor(address, uid, pid):
    """Answers every request with success and `pid`. Yields the commands that it was sent."""
    commands = []
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"\0{address}")
        os.seteuid(uid)  # The kernel notes who listens.
        try:
            server.listen()
        finally:
            os.seteuid(0)

        def serve():
            with contextlib.suppress(OSError):
                while True:
                    with server.accept()[0] as client:
                        if request := client.recv(4096):
                            commands.append(request[0])
                            client.sendall(struct.pack("iiP", 0, 0, pid))

        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield commands
        finally:
            server.shutdown(socket.SHUT_RDWR)
            thread.join()


@pytest.mark.parametrize("listener", ["not root", "of another container"])
def test_only_the_containers_own_monitor_is_asked_and_its_program_is_never_replaced(v2, listener):
    v2.configure(repair_lxc=True)
    name = v2.root.name
    guest = system_container(v2, f"/lxc.payload.{name}", {"195:0", CONTROL})
    v2.cgroup(f"/lxc.monitor.{name}")
    before = guest.filter()
    uid, pid, asked = (NOBODY, guest.process.pid, set()) if listener == "not root" else (0, os.getpid(), {4})
    with false_monitor(f"{v2.root}/{name}/command", uid, pid) as commands:
        report = v2.once()
    assert (report.state(guest), guest.filter(), set(commands)) == ("failed", before, asked)
    assert "LXC's monitor" in report.messages(guest)["repair-failed"]


def test_a_request_has_credentials_before_the_monitor_asks_for_them(v2, monkeypatch):
    """Between the monitor's accept() and its setsockopt(), the kernel adds none of its own accord."""
    address, accepted, senders = f"\0{v2.root}/command", threading.Event(), []

    def serve(server):
        with server.accept()[0] as client:
            accepted.set()
            select.select([client], [], [], PATIENCE)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            [(_, _, credentials)] = client.recvmsg(4096, 64)[1]
            senders.append(struct.unpack("iII", credentials))
            client.sendall(struct.pack("iiP", 0, 0, 0))

    def send_late(connection, data):
        assert accepted.wait(PATIENCE)
        connection.send(data)

    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address)
        server.listen()
        monkeypatch.setattr(socket.socket, "sendall", send_late)
        monkeypatch.setattr(lxc, "TIMEOUT", PATIENCE)
        thread = threading.Thread(target=serve, args=(server,))
        thread.start()
        lxc._ask(address, 4)
        thread.join()
    assert senders == [(os.getpid(), 0, os.getgid())]


def test_a_monitor_that_is_not_there_is_retried_with_pauses(v2):
    """Listing the container's child cgroups would look like a new program, and so cause a retry at once."""
    v2.configure(repair_lxc=True)
    name = v2.root.name
    guest = system_container(v2, f"/lxc.payload.{name}", {"195:0", CONTROL})
    guest.child("init.scope")
    v2.cgroup(f"/lxc.monitor.{name}")
    daemon = v2.daemon()
    guest.wait_until(lambda: daemon.metric("repairs_total", result="failed") >= 3, "three attempts")
    time.sleep(1)
    assert daemon.metric("repairs_total", result="failed") < 15


def test_a_bundle_left_behind_gives_nothing_to_a_later_user_of_its_cgroup(bench):
    cgroup = bench.cgroup("/default/trainer").wipe().start()
    bundle = bench.root / CONTAINERD.format(id="trainer")
    files.write(bundle / "config.json", files.spec(cgroup.name, devices={"/dev/nvidia0": "195:0"}))
    files.write(bundle / "init.pid", str(os.getpid()))
    assert (bench.once().of(cgroup), cgroup.allowed()) == (None, set())
    files.write(bundle / "init.pid", str(cgroup.process.pid))
    assert (bench.once().state(cgroup), cgroup.allowed()) == ("repaired", {"195:0"})
