"""A wipe is undone, and a decision is not."""

import itertools
import json
import os
import time

import pytest

from reconciler.cgroup.program import DENY_ALL
from reconciler.cgroup.v1 import V1Layer
from reconciler.reconcile import repair
from tests.patches import timing
from tests.support.guest import syscalls
from tests.support.report import Report
from tests.support.waiting import wait_until
from tests.workbench import files, shapes
from tests.workbench.cgroup import BASE, EVERY
from tests.workbench.files import BUSES, CONTROL, INSTANCES, UUIDS, with_companions

pytestmark = pytest.mark.kernel

FUSE = "10:229"
RECORD = "trusted.gpu-cgroup-reconciler.record"
BOTH, FIRST = with_companions(0, 1), with_companions(0)
ALL_NODES = ("nvidia1", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")


def released(bench, container):
    return bench.once(dry_run=True).of(container)["released"]


def wait_for_release(daemon, count=1):
    daemon.wait_for("findings", count, code="released")


def in_spec(*minors):
    return {"/dev/nvidiactl": CONTROL} | {f"/dev/nvidia{minor}": f"195:{minor}" for minor in minors}


class TestOneGpuIsClosed:
    @pytest.mark.parametrize("was_repaired", [False, True], ids=["the hook's", "ours"])
    def test_it_stays_closed_and_the_other_is_kept(self, bench, was_repaired):
        container = bench.healthy(0, 1)
        daemon = bench.daemon()
        if was_repaired:
            container.wipe().wait_for(BOTH)
        witness = bench.cgroup(container.name).start()
        container.take("195:1")
        with witness.watching(["195:1"]) as seen:
            wait_for_release(daemon)
            container.wipe().wait_for(FIRST)
            daemon.kill()
            container.wipe()
            bench.daemon()
        assert (seen.allowed, container.allowed()) == (0, FIRST)
        assert "no longer keeps /dev/nvidia1 (195:1)" in daemon.log
        witness.stop()

        report = bench.once()
        entry = report.of(container)
        assert (report.status, entry["state"], entry["released"]) == (0, "ok", ["195:1"])
        assert (set(entry["expected"]), entry["missing"], report.codes(container)) == (
            FIRST,
            [],
            {"released"},
        )
        explained = Report.printed_by(bench.cli("explain", container.id, "-ojson")).of(container)
        assert explained | {"refusals": None} == entry

    def test_it_is_no_drift_and_no_incident(self, bench):
        container = bench.healthy(0, 1)
        daemon = bench.daemon()
        container.take("195:1")
        wait_for_release(daemon)
        assert daemon.metric("repairs_total") == daemon.metric("containers", state="drifted") == 0
        assert (daemon.stop(), bench.history(), "lost its devices" in daemon.log) == (0, [], False)

    def test_at_first_sight(self, bench):
        container = bench.healthy(0, 1).take("195:1")
        assert released(bench, container) == ["195:1"]
        assert (bench.once().state(container), container.allowed()) == ("ok", FIRST)
        container.wipe()
        assert (bench.once().state(container), container.allowed()) == ("repaired", FIRST)

    def test_a_rewrite_that_follows_the_denial_at_once(self, v1):
        container = v1.healthy(0, 1)
        daemon = v1.daemon(patch=timing.still_for(5))
        container.take("195:1")
        time.sleep(1)
        container.wipe().wait_for(FIRST)
        wait_for_release(daemon)

    def test_a_rewrite_whose_events_are_read_after_the_list(self, v1, tmp_path):
        container, deaf = v1.healthy(0, 1), tmp_path / "deaf"
        daemon = v1.daemon(patch=timing.still_for(30, at_most=30) + timing.deaf(deaf))
        container.take("195:1")
        time.sleep(1)
        deaf.touch()
        container.wipe()
        time.sleep(0.3)
        deaf.unlink()
        wait_for_release(daemon)
        container.wait_for(FIRST)

    def test_a_denial_between_a_repair_and_its_read_back(self, bench, monkeypatch):
        container = bench.healthy(0, 1)
        bench.once()
        container.wipe()
        write = repair._first_failure

        def write_and_take(steps):
            monkeypatch.undo()
            write(steps)
            container.take("195:1")

        monkeypatch.setattr(repair, "_first_failure", write_and_take)
        assert (bench.once().of(container)["released"], container.allowed()) == (["195:1"], FIRST)

    def test_vouching_does_not_reopen_it(self, v1):
        container = v1.healthy(0, 1).take("195:1")
        v1.set_toolkit()
        assert v1.once(container.id, trust_mounts=True).of(container)["released"] == ["195:1"]
        assert container.allowed() == FIRST

    def test_it_is_kept_again_once_someone_allows_it(self, bench):
        container = bench.healthy(0, 1)
        daemon = bench.daemon()
        container.wipe().wait_for(BOTH)
        container.take("195:1")
        wait_for_release(daemon)
        container.wipe([*BASE, *shapes.allow(*BOTH)])
        wait_for_release(daemon, 0)
        container.wipe().wait_for(BOTH)

    def test_the_gap_in_an_old_systemds_reload_does_not_allow_it(self, v2):
        container = v2.healthy(0, 1, name="/system.slice/docker-{id}.scope").take("195:1")
        files.write(v2.root / "run/systemd/transient" / container.path.name, "")
        v2.once()
        container.detach()
        assert (v2.once().of(container)["released"], container.allowed()) == (["195:1"], BOTH)
        container.wipe([*BASE, *shapes.allow(*FIRST)])
        assert (v2.once().state(container), container.allowed()) == ("ok", FIRST)

    def test_a_mig_instance(self, bench):
        caps = [f"511:{minor}" for minor in INSTANCES]
        nodes = [f"nvidia-caps/nvidia-cap{minor}" for minor in INSTANCES]
        container = bench.healthy(**bench.by_hook(1, nodes=nodes), granted={*with_companions(1), *caps})
        bench.once()
        container.take(*caps[:2])
        [hint] = [each["hint"] for each in bench.once()["findings"] if each["code"] == "released"]
        assert f"{container.id[:12]} nvidia1 --undo" in hint
        container.wipe()
        assert bench.once().of(container)["released"] == caps[:2]
        assert container.allowed(EVERY) == {*with_companions(1), *caps[2:]}

    def test_a_grant_of_the_whole_major_is_narrowed(self, bench):
        bench.configure(grant="major")
        container = bench.healthy(0, 1).wipe()
        bench.once()
        assert bench.cli("release", container.id, "nvidia1").returncode == 0
        assert container.allowed() == FIRST
        container.wipe()
        bench.once()
        assert container.allowed() == FIRST

    def test_behind_a_list_that_allows_by_default(self, v1):
        container = v1.gpu_container(0, wipe=False).deny("195:0")
        assert (v1.once().of(container)["released"], container.allowed(["195:0"])) == (["195:0"], set())

    def test_a_denial_that_a_repair_lifted_is_put_back(self, v1):
        container = v1.container(**v1.by_hook(0, 1), wipe=False).deny(*BOTH)
        assert v1.once().state(container) == "repaired"
        assert v1.cli("release", container.id, "nvidia1").returncode == 0
        assert container.allowed(BOTH) == FIRST
        container.write("devices.allow", "c 195:1 rwm")
        assert (v1.once().of(container)["released"], container.allowed(BOTH)) == ([], BOTH)
        assert v1.cli("release", container.id, "nvidia1").returncode == 0
        assert container.allowed(BOTH) == BOTH  # the owner has lifted it this time

    def test_a_faulty_gpu_that_then_leaves_the_node_raises_no_doubt(self, bench):
        container = bench.healthy(0, 1).take("195:1")
        bench.once()
        files.remove_gpu(bench.proc, 1)
        report = bench.once()
        assert (report.status, report.codes(container)) == (0, {"released"})

    @pytest.mark.parametrize(("gpus", "left"), [("", FIRST), ('gpus = ["nvidia0", "nvidia1"]', BOTH)])
    def test_only_a_config_that_names_the_gpus_outranks_it(self, bench, gpus, left):
        bench.configure(f'[[cgroups]]\nmatch = "/job"\n{gpus}')
        job = bench.cgroup("/job").wipe([*BASE, *shapes.allow(*BOTH)]).start()
        bench.once()
        job.take("195:1")
        assert (bench.once().status, job.allowed()) == (0, left)
        job.wipe()
        bench.once()
        assert job.allowed() == left
        assert bench.cli("release", "/job").returncode == (2 if gpus else 0)


class TestAWipeThatLeavesNvidiactl:
    def test_what_the_spec_allows(self, bench):
        container = bench.healthy(0, 1, devices=in_spec(0))
        bench.daemon()
        container.wipe([*BASE, *shapes.allow(CONTROL, "195:0")]).wait_for(BOTH)

    @pytest.mark.parametrize(
        ("file", "line"),
        [
            ("run/systemd/transient/{unit}", "DeviceAllow=/dev/char/195:255 rwm"),
            ("run/systemd/transient/{unit}.d/50-DeviceAllow.conf", "DeviceAllow=/dev/char/195:255 rwm"),
            ("etc/systemd/system/docker-.scope.d/gpu.conf", "DeviceAllow = /dev/nvidiactl\r"),
            ("dev/char/195:255", ""),
        ],
    )
    def test_what_the_unit_started_with(self, bench, file, line):
        container = bench.container("/system.slice/docker-{id}.scope", devices=in_spec(0, 1), granted=())
        files.write(bench.root / "run/systemd/transient" / container.path.name, "")
        files.write(bench.root / file.format(unit=container.path.name), f"[Scope]\n{line}\n")
        files.write(container.bundle / "init.pid", str(container.process.pid))
        container.wipe([*BASE, *shapes.allow(CONTROL)])
        assert (bench.once().state(container), container.allowed()) == ("repaired", {*in_spec(0, 1).values()})

    @pytest.mark.parametrize(
        "order", [sorted, lambda numbers: sorted(numbers, reverse=True)], ids=["up", "down"]
    )
    def test_a_slow_writer_that_denies_one_device_at_a_time(self, v1, order):
        container = v1.healthy(0, 1)
        v1.daemon()
        for number in order(BOTH):
            container.deny(number)
            time.sleep(0.02)
        container.wait_for(BOTH)
        assert released(v1, container) == []

    @pytest.mark.parametrize("before", range(1, len(BOTH)))
    def test_a_second_wipe_between_two_writes_of_the_repair(self, v1, monkeypatch, before):
        container = v1.healthy(0, 1)
        v1.once()
        container.wipe()
        allow, writes = V1Layer.allow, itertools.count()

        def wipe_and_allow(*arguments):
            if next(writes) == before:
                container.wipe()
            allow(*arguments)

        monkeypatch.setattr(V1Layer, "allow", wipe_and_allow)
        assert (v1.once().of(container)["released"], container.allowed()) == ([], BOTH)

    def test_a_slow_writer_that_has_not_reached_the_gpus(self, v1):
        container = v1.healthy(0, 1)
        daemon = v1.daemon("--dry-run")
        container.write("devices.deny", "a")
        for rule in (*BASE, *shapes.allow(*sorted(BOTH, reverse=True))):
            container.write("devices.allow", rule)
            time.sleep(0.02)
        daemon.wait_for("containers", 1, state="ok")
        assert "no longer keeps" not in daemon.log

    @pytest.mark.parametrize("is_hidden", [False, True])
    def test_a_parents_denial_that_ends(self, v1, is_hidden):
        parent = v1.cgroup("/k8s.io")
        if not is_hidden:
            parent.wipe([*BASE, *shapes.allow(*BOTH)])
        container = v1.healthy(0, 1)
        v1.once()
        parent.deny("195:1")
        report = v1.once()
        assert (report.state(container), report.codes(container)) == ("failed", {"parent-denies"})
        parent.write("devices.allow", "c 195:1 rwm")
        assert (v1.once().state(container), container.allowed()) == ("repaired", BOTH)

    def test_a_gpu_that_was_away_during_the_repair(self, bench):
        container = bench.healthy(0, 1)
        bench.once()
        files.remove_gpu(bench.proc, 1)
        container.wipe()
        assert (bench.once().state(container), container.allowed()) == ("unknown", FIRST)
        files.load_driver(bench.proc)
        assert (bench.once().state(container), container.allowed()) == ("repaired", BOTH)

    def test_systemds_first_program_as_the_hook_patched_it(self, v2):
        """runc 1.1.5 left the spec's devices out of the unit, and the hook allowed only its own."""
        container = v2.healthy(1, devices={"/dev/nvidia0": "195:0", "/dev/fuse": FUSE})
        container.attach(shapes.hooked(shapes.allow(*with_companions(1), access="rw"), shapes.systemd(BASE)))
        time.sleep(0.02)
        files.write(container.bundle / "init.pid", str(container.process.pid))
        assert (v2.once().state(container), container.allowed()) == ("repaired", BOTH)

    def test_only_uvm_is_lost(self, bench):
        container = bench.healthy(0, 1).take(files.UVM)
        assert (bench.once().state(container), container.allowed()) == ("repaired", BOTH)


class TestLending:
    def test_a_gpu_that_moves_to_another_container(self, bench):
        first, second = bench.healthy(0), bench.healthy(2)
        daemon = bench.daemon()
        first.mount("nvidia1").set_access(BOTH)
        wait_until(lambda: "nvidia1" in daemon.log, "the daemon to see the GPU")
        first.wipe().wait_for(BOTH)

        first.unmount("nvidia1").set_access(FIRST)
        second.mount("nvidia1").set_access(with_companions(1, 2))
        wait_for_release(daemon)
        wait_until(
            lambda: "195:1" in bench.once(dry_run=True).of(second)["expected"], "the second to have it"
        )
        first.wipe().wait_for(FIRST)
        second.wipe().wait_for(with_companions(1, 2))

    @pytest.mark.parametrize("by", ["daemon", "once"])
    def test_every_node_is_unmounted_and_denied(self, bench, by):
        container = bench.healthy(1)
        daemon = bench.daemon() if by == "daemon" else bench.once()
        witness = bench.cgroup(container.name).start()
        container.unmount(*ALL_NODES).set_access(set())
        with witness.watching(["195:1"]) as seen:
            if by == "daemon":
                wait_for_release(daemon)
            report = bench.once()
        assert (seen.allowed, report.state(container)) == (0, "ok")
        assert set(report.of(container)["released"]) == with_companions(1)

    def test_a_denial_that_comes_before_the_unmount(self, bench):
        container = bench.healthy(1).set_access(set())
        assert bench.once().state(container) == "repaired"
        container.unmount(*ALL_NODES)
        assert (bench.once().state(container), container.allowed()) == ("ok", set())

    @pytest.mark.parametrize("by", ["daemon", "once"])
    @pytest.mark.parametrize("is_removed", [True, False])
    def test_a_node_from_mknod_beside_the_specs_own(self, bench, by, is_removed):
        """What is left is what the spec allows, so only the node tells a decision from a wipe."""
        own = set(in_spec(0).values())
        container = bench.container(devices=in_spec(0), granted=(), mounted=[(bench.config, "/dev/other")])
        bench.daemon() if by == "daemon" else bench.once()
        container.as_root("mknod /dev/nvidia1 c 195 1").set_access({*own, "195:1"})
        wait_until(lambda: "195:1" in bench.once(dry_run=by == "daemon").of(container)["expected"], "the GPU")
        wait_until(lambda: b'"made":[[' in os.getxattr(container.path, RECORD), "the record to have it")
        container.as_root("rm /dev/nvidia1" if is_removed else "true").set_access(own)
        if by == "once":
            bench.once()
        if is_removed:
            wait_until(lambda: released(bench, container) == ["195:1"], "the release")
        container.wait_for(own if is_removed else {*own, "195:1"})

    def test_a_node_from_mknod_that_is_removed_before_a_whole_wipe(self, bench):
        container = bench.healthy(0)
        daemon = bench.daemon()
        container.as_root("mknod /dev/nvidia1 c 195 1").set_access(BOTH)
        wait_until(lambda: b'"made":[[' in os.getxattr(container.path, RECORD), "the record to have it")
        container.as_root("rm /dev/nvidia1").wipe()
        wait_for_release(daemon)
        container.wait_for(FIRST)

    def test_a_node_from_mknod_that_is_removed_after_its_rule_was_repaired(self, v2):
        """A runtime's program is whole, so its repair does not wait for stillness."""
        container = v2.healthy(0)
        v2.configure(sweep_interval=0.5)
        daemon = v2.daemon(patch=timing.still_for(3600, at_most=3600))
        container.as_root("mknod /dev/nvidia1 c 195 1").set_access(BOTH)
        wait_until(lambda: b'"made":[[' in os.getxattr(container.path, RECORD), "the record to have it")
        container.set_access(set()).wait_for(BOTH)
        container.as_root("rm /dev/nvidia1")
        wait_for_release(daemon)
        container.wait_for(FIRST)

    def test_an_unmount_alone_takes_nothing(self, bench):
        container = bench.healthy(0, 1)
        bench.once()
        container.unmount("nvidia1")
        assert (bench.once().of(container)["released"], container.allowed()) == ([], BOTH)

    @pytest.mark.parametrize("action", ["unmount", "userns"])
    def test_what_a_tenant_does_to_its_mounts_is_no_decision(self, bench, action):
        container = bench.healthy(0, 1)
        bench.once()
        container.tell(action).wipe()
        assert (bench.once().state(container), container.allowed()) == ("repaired", BOTH)


class TestAnotherAgentsProgram:
    @pytest.mark.parametrize("denied", [["195:1", FUSE], ["195:*", "508:*", FUSE], ["195:1"]])
    def test_it_is_left_alone_until_it_is_detached(self, v2, denied):
        container = v2.healthy(0, 1, devices={"/dev/fuse": FUSE})
        daemon = v2.daemon()
        rules = [rule._replace(allow=False) for rule in shapes.allow(*denied)]
        program = syscalls.load(shapes.runc(rules, default=True), "agent")
        try:
            syscalls.attach(container.path, program)
            wait_for_release(daemon)
            left = container.allowed()
            container.wipe([*BASE, *shapes.allow(FUSE)]).wait_for(left)
            assert (v2.once().status, "195:1" in container.allowed()) == (0, False)
            syscalls.detach(container.path, program)
        finally:
            os.close(program)
        container.wait_for({*BOTH, FUSE}, [*EVERY, FUSE])

    def test_a_ban_on_every_device_is_left_alone(self, v2):
        """It has no name and two instructions, as an old systemd's program for an empty list has."""
        container = v2.healthy(0, 1, devices={"/dev/fuse": FUSE})
        program = syscalls.load(DENY_ALL, "")
        try:
            syscalls.attach(container.path, program)
            assert (v2.once().status, container.allowed()) == (0, set())
            syscalls.detach(container.path, program)
        finally:
            os.close(program)
        assert (v2.once().of(container)["released"], container.allowed()) == ([], BOTH)

    def test_such_a_ban_counts_until_it_is_detached_even_beside_a_newer_list(self, v2):
        container = v2.healthy(0, 1, devices={"/dev/fuse": FUSE})
        program = syscalls.load(DENY_ALL, "")
        try:
            syscalls.attach(container.path, program)
            v2.once()
            container.wipe([*BASE, *shapes.allow(*FIRST, FUSE)], name="")
            v2.once()
            assert container.allowed() == set()
            syscalls.detach(container.path, program)
        finally:
            os.close(program)
        assert (v2.once().of(container)["released"], container.allowed()) == (["195:1"], FIRST)

    @pytest.mark.parametrize("how", ["by the command", "by the owner"])
    def test_a_decision_that_is_made_behind_it_outlasts_it(self, v2, how):
        container = v2.healthy(0, 1, devices={"/dev/fuse": FUSE})
        program = syscalls.load(shapes.runc(BASE), "agent")
        try:
            syscalls.attach(container.path, program)
            v2.once()
            if how == "by the command":
                v2.release(container.id, "nvidia1")
            container.wipe([*BASE, *shapes.allow(FUSE, *(FIRST if how == "by the owner" else ()))])
            syscalls.detach(container.path, program)
        finally:
            os.close(program)
        assert (v2.once().of(container)["released"], container.allowed()) == (["195:1"], FIRST)

    def test_it_outranks_an_undo(self, v2):
        container = v2.healthy(1, devices={"/dev/fuse": FUSE})
        container.attach(shapes.runc(BASE), "agent")
        before = container.filter()
        done = v2.cli("release", container.id, "--undo")
        assert (done.returncode, "is released" in done.stdout) == (1, True)
        assert container.filter() == before


class TestTheCommand:
    @pytest.mark.parametrize("name", ["nvidia1", "/dev/nvidia1", UUIDS[1], "0000" + BUSES[1].upper()])
    def test_it_denies_nothing_and_the_next_wipe_takes_the_gpu(self, bench, name):
        container = bench.healthy(0, 1)
        before = container.filter()
        done = bench.cli("release", container.id[:12], name)
        assert (done.returncode, container.filter()) == (0, before)
        assert "/dev/nvidia1 is released, and the container can still open it" in done.stdout
        report = bench.once()
        assert (report.state(container), report.codes(container)) == ("ok", {"released"})
        container.wipe()
        bench.once()
        assert container.allowed() == FIRST

    def test_a_running_daemon_follows_it_and_its_undo(self, bench):
        container = bench.healthy(0, 1)
        daemon = bench.daemon()
        container.wipe().wait_for(BOTH)
        assert bench.cli("release", container.id).stdout.count("cannot open it") == 2
        wait_for_release(daemon)
        container.wipe().wait_for(with_companions())

        done = bench.cli("release", container.id, "nvidia0", "--undo", "--output=json")
        assert (Report.printed_by(done).of(container)["released"], container.allowed()) == (["195:1"], FIRST)
        container.wipe().wait_for(FIRST)

    def test_undo_reopens_a_gpu_that_was_closed(self, bench):
        container = bench.healthy(0, 1).take("195:1")
        assert "is kept, and the container can open it" in bench.cli("release", container.id, "--undo").stdout
        assert (bench.once().of(container)["released"], container.allowed()) == ([], BOTH)
        assert bench.history() == []

    def test_an_undo_that_leaves_the_gpu_closed_fails(self, bench):
        container = bench.healthy(0)
        bench.release(container.id)
        container.wipe()
        bench.configure(exclude=[container.id])
        done = bench.cli("release", container.id, "--undo")
        assert (done.returncode, container.allowed()) == (1, set())
        assert "is kept, and the container cannot open it" in done.stdout

    def test_undo_gives_each_child_what_it_had(self, v1):
        container = v1.healthy(0, 1)
        children = [container.child(str(minor)).start().deny(f"195:{1 - minor}") for minor in (0, 1)]
        v1.once()
        container.take("195:1")
        v1.once()
        v1.release(container.id, undo=True)
        assert [child.allowed() for child in children] == [with_companions(0), with_companions(1)]

    def test_under_a_dry_run_it_only_writes_the_record(self, bench):
        container = bench.healthy(0, 1).wipe()
        bench.once()
        bench.configure(dry_run=True)
        daemon = bench.daemon()
        assert "can still open it" in bench.cli("release", container.id, "nvidia1").stdout
        wait_for_release(daemon)
        assert container.allowed() == BOTH

    def test_a_pod_is_named_as_kubectl_names_it(self, bench):
        pod = bench.healthy(0, 1, make=bench.pod, ids=UUIDS[:2])
        entry = bench.once().of(pod)
        done = bench.cli("release", f"{entry['namespace']}/{entry['pod']}", UUIDS[0], "-ojson")
        assert json.loads(done.stdout)["containers"][0]["released"] == ["195:0"]

    @pytest.mark.parametrize("name", ["nvidia2", UUIDS[2], "1", "", "GPU-", "\x1b[2J"])
    def test_a_gpu_that_it_was_not_given_changes_nothing(self, bench, name):
        container = bench.healthy(0, 1)
        done = bench.cli("release", container.id, "nvidia0", name)
        assert (done.returncode, "\x1b" in done.stderr, released(bench, container)) == (2, False, [])
        assert all(f"nvidia{minor} ({UUIDS[minor]}, {BUSES[minor]})" in done.stderr for minor in (0, 1))

    def test_a_workload_whose_manager_keeps_its_gpus(self, v1):
        job = v1.cgroup("/slurm/uid_1000/job_7").wipe([*BASE, *shapes.allow(*FIRST)]).start()
        done = v1.cli("release", job.name)
        assert (done.returncode, "nothing to release" in done.stderr) == (2, True)

    def test_it_ends_with_the_run(self, bench):
        container = bench.healthy(0, 1)
        bench.cli("release", container.id, "nvidia1")
        container.stop()
        container.start(bench.hook_mounts(0, 1)).wipe()
        assert (bench.once().of(container)["released"], container.allowed()) == ([], BOTH)
