"""Nothing is granted without proof that the container had it."""

import os
import shutil
import time

import pytest

from reconciler.base import clock
from reconciler.sources import process
from reconciler.sources import process as descriptors
from tests.patches import timing
from tests.support.waiting import wait_until
from tests.workbench import files
from tests.workbench.bench import TOOLKIT
from tests.workbench.cgroup import EVERY, NVIDIA
from tests.workbench.files import INSTANCES, UUIDS, with_companions

pytestmark = pytest.mark.kernel

ALL = (0, 1, 2, 3)
RECORD = "trusted.gpu-cgroup-reconciler.record"


def under_no_cgroups(bench):
    """It is allocated every GPU, which proves nothing."""
    bench.set_toolkit(no_cgroups=True)
    return bench.healthy(*ALL, variable="all", make=bench.pod, ids=UUIDS, granted=()).erase()


class TestTheHooksRuleIsGone:
    def test_a_chmod_of_the_config(self, bench):
        pod = under_no_cgroups(bench)
        time.sleep(0.02)
        (bench.root / TOOLKIT).chmod(0o600)
        report = bench.once()
        assert (report.state(pod), report.codes(pod), pod.allowed()) == (
            "unknown",
            {"unproven-devices"},
            set(),
        )

    @pytest.mark.parametrize("step", [-60, 60])
    @pytest.mark.parametrize("is_turned_off", [False, True])
    def test_a_clock_that_was_set(self, bench, monkeypatch, step, is_turned_off):
        pod = under_no_cgroups(bench)
        if is_turned_off:
            bench.set_toolkit()
        booted_at = clock.booted_at()
        monkeypatch.setattr(clock, "booted_at", lambda: booted_at + step)
        assert (bench.once().state(pod), pod.allowed()) == ("unknown" if is_turned_off else "ignored", set())

    def test_an_older_directory_that_is_moved_into_place(self, bench):
        older, folder = bench.root / "older", (bench.root / TOOLKIT).parent
        files.write(older / "config.toml", "")
        pod = under_no_cgroups(bench)
        time.sleep(0.02)
        shutil.rmtree(folder)
        older.rename(folder)
        assert (bench.once().state(pod), pod.allowed()) == ("unknown", set())

    def test_a_toolkit_that_is_removed_with_its_config(self, bench):
        folder = bench.root / "usr/local/nvidia/toolkit"
        files.write(folder / "nvidia-container-runtime-hook", "")
        config = "[nvidia-container-cli]\nno-cgroups = true\n"
        files.write(folder / ".config/nvidia-container-runtime/config.toml", config)
        hook = "/usr/local/nvidia/toolkit/nvidia-container-runtime-hook"
        container = bench.healthy(0, hook=hook, granted=()).erase()
        time.sleep(0.02)
        shutil.rmtree(folder)
        assert (bench.once().state(container), container.allowed()) == ("unknown", set())

    @pytest.mark.parametrize(("how", "is_proof"), [("open", True), ("opath", False)])
    def test_a_descriptor(self, bench, how, is_proof):
        """No driver here has the GPUs' major, so /dev/full plays an IMEX channel."""
        channel = "nvidia-caps-imex-channels/channel7"
        files.load_driver(bench.proc, files.MAJORS | {"nvidia-caps-imex-channels": 1})
        files.make_node(bench.dev / channel, "1:7")
        container = bench.healthy(**bench.by_hook(0, nodes=[channel]), granted={*with_companions(0), "1:7"})
        container.tell(how).erase()
        bench.set_toolkit()
        assert bench.once().state(container) == "unknown"
        assert container.allowed([*NVIDIA, "1:7"]) == ({"1:7"} if is_proof else set())

    def test_one_open_gpu_proves_its_control_nodes_and_no_other_gpu(self, bench, monkeypatch):
        """The descriptor is a stand-in. The guest's tests have a driver that can be opened."""
        container = bench.healthy(0, 1).erase()
        bench.set_toolkit()
        table = (bench.proc / f"{container.process.pid}/mountinfo").read_text().splitlines()
        [mount_id] = [int(line.split()[0]) for line in table if " /dev/nvidia1 " in line]
        held = process.Descriptor(container.process.pid, "/dev/nvidia0", mount_id)
        monkeypatch.setattr(descriptors, "open_nodes", lambda *_: [held])
        for _ in range(2):
            assert (bench.once().of(container)["in_doubt"], container.allowed()) == (
                ["195:0"],
                with_companions(1),
            )

    def test_one_command_vouches_for_all_that_a_dry_run_shows(self, bench):
        bench.set_toolkit()
        replaced = bench.healthy(3)
        bench.once()
        unknown = [bench.healthy(minor).erase() for minor in (0, 1)]
        bench.set_toolkit()
        files.load_driver(bench.proc, uuids=[*UUIDS[:3], "GPU-ffffffff"])
        replaced.wipe()
        forgeable = bench.healthy(2).tell("userns").erase()
        shown = [each for each in bench.once(dry_run=True).findings if each["code"] == "unproven-devices"]
        covered = {each["container"] for each in shown if "once --all --trust-mounts" in each["hint"]}
        assert (len(shown), covered) == (3, {container.id for container in unknown})
        assert bench.cli("once", "--all", "--trust-mounts", "--dry-run").returncode == 1
        assert [container.allowed() for container in unknown] == [set(), set()]

        bench.cli("once", "--all", "--trust-mounts")
        assert [container.allowed() for container in unknown] == [with_companions(0), with_companions(1)]
        assert (replaced.allowed(), forgeable.allowed()) == (with_companions(), set())


class TestNames:
    @pytest.mark.parametrize("number", ["250:0", "509:0"], ids=["another driver's", "nvswitch"])
    def test_another_device_under_uvms_name(self, bench, number):
        devices = {"/dev/nvidia0": "195:0", "/dev/nvidia-uvm": number}
        container = bench.container(devices=devices, granted=()).wipe()
        assert (bench.once().state(container), container.allowed()) == ("unknown", {"195:0"})

    @pytest.mark.parametrize("way", ["spec", "hook"])
    def test_todays_uvm_needs_the_record_or_the_operator(self, bench, way):
        def start():
            if way == "hook":
                return bench.healthy(0)
            return bench.container(
                devices={"/dev/nvidia0": "195:0", "/dev/nvidia-uvm": files.UVM}, granted=()
            )

        recorded = start()
        bench.once()
        unseen = start()
        files.load_driver(bench.proc, files.MAJORS | {"nvidia-uvm": 507})
        report = bench.once()
        assert (recorded.allowed(["507:0"]), unseen.allowed(["507:0"])) == ({"507:0"}, set())
        assert (report.state(unseen), report.codes(unseen)) == ("unknown", {"stale-container-node"})
        bench.once(unseen.id, trust_mounts=True)
        assert unseen.allowed(["507:0"]) == {"507:0"}


class TestMig:
    CAPS = frozenset(f"511:{minor}" for minor in INSTANCES[:2])

    def start(self, bench):
        files.set_mig_instances(bench.proc, 1, (7, 1))
        nodes = [f"nvidia-caps/nvidia-cap{minor}" for minor in INSTANCES[:2]]
        container = bench.healthy(**bench.by_hook(1, nodes=nodes), granted=with_companions(1) | self.CAPS)
        time.sleep(0.02)  # start times are counted in hundredths of a second
        return container

    @pytest.mark.parametrize("was_seen", [True, False])
    def test_an_instance_that_is_made_again_for_someone_else(self, bench, was_seen):
        container = self.start(bench)
        if was_seen:
            container.wipe()
            assert bench.once().state(container) == "repaired"
        files.set_mig_instances(bench.proc, 1)
        report = bench.once()
        assert (report.state(container), report.codes(container)) == ("unknown", {"gpu-missing"})
        assert container.allowed(self.CAPS) == (set() if was_seen else self.CAPS)

        files.set_mig_instances(bench.proc, 1, (7, 1))
        container.wipe()
        assert (bench.once().state(container), container.allowed(EVERY)) == ("unknown", with_companions(1))

    def test_an_instance_that_is_newer_than_the_daemons_last_look(self, bench):
        files.set_mig_instances(bench.proc, 1)
        daemon = bench.daemon()
        container = self.start(bench)
        daemon.wait_for("containers", 1, state="ok")
        container.wipe().wait_for(with_companions(1) | self.CAPS, EVERY)

    def test_a_gpu_that_does_not_list_its_instances_now(self, bench):
        container = self.start(bench).wipe()
        shutil.rmtree(bench.proc / "driver/nvidia/capabilities/gpu1")
        files.set_mig_instances(bench.proc, 2)
        assert bench.once().state(container) == "repaired"


class TestAllocations:
    def restart(self, bench, pod):
        pod.remove()
        annotations = files.cri_annotations(pod.uid, "trainer")
        name = f"/kubepods/pod{pod.uid}/{{id}}"
        return bench.healthy(*ALL, variable="all", name=name, annotations=annotations)

    def test_a_container_that_restarts_after_the_checkpoint_was_lost(self, bench):
        pod = bench.healthy(*ALL, variable="all", make=bench.pod, ids=[UUIDS[1]])
        bench.once()
        bench.entries.clear()
        bench.allocate()
        again = self.restart(bench, pod).wipe()
        assert (bench.once().state(again), again.allowed()) == ("repaired", with_companions(1))

    def test_the_same_for_a_container_outside_its_pods_slice(self, bench):
        uid = "0a1b2c3d-0000-4000-8000-000000000000"
        place = f"kubepods-pod{uid.replace('-', '_')}.slice"
        bench.cgroup(f"/kubepods.slice/{place}")
        options = {
            "name": f"/runtime/{place}:cri-containerd:{{id}}",
            "cgroup": f"{place}:cri-containerd:{{id}}",
        }
        options |= {"variable": "all", "annotations": files.cri_annotations(uid, "trainer")}
        bench.allocate(files.entry(uid, [UUIDS[1]]))
        first = bench.healthy(*ALL, **options)
        bench.once()
        first.remove()
        bench.entries.clear()
        bench.allocate()
        again = bench.healthy(*ALL, **options).wipe()
        assert (bench.once().state(again), again.allowed()) == ("repaired", with_companions(1))

    def test_a_container_that_restarts_with_a_new_allocation(self, bench):
        pod = bench.healthy(*ALL, variable="all", make=bench.pod, ids=[UUIDS[1]])
        bench.once()
        bench.entries.clear()
        bench.allocate(files.entry(pod.uid, [UUIDS[2]]))
        again = self.restart(bench, pod).wipe()
        report = bench.once()
        assert (again.allowed(), "allocation-changed" in report.codes) == (with_companions(2), False)

    def test_the_daemon_waits_for_the_checkpoint_before_it_takes_the_pods_word(self, bench):
        pod = bench.healthy(*ALL, variable="all", make=bench.pod, ids=[UUIDS[1]])
        daemon = bench.daemon()
        bench.entries.clear()
        bench.allocate(files.entry(pod.uid, [UUIDS[2]]))
        again = self.restart(bench, pod)
        wait_until(lambda: again.id[:12] in daemon.log, "the daemon to see the new run")
        again.wipe().wait_for(with_companions(2))

    def test_a_later_allocation_neither_takes_nor_gives(self, bench):
        pod = bench.healthy(*ALL, variable="all", make=bench.pod, ids=[UUIDS[1]]).wipe()
        daemon = bench.daemon()
        bench.entries.clear()
        bench.allocate(files.entry(pod.uid, [UUIDS[2]]))
        daemon.wait_for("findings", 1, code="allocation-changed")
        assert pod.allowed() == with_companions(1)
        pod.wipe().wait_for(with_companions(1))


class TestADeviceThatIsAddedLater:
    def add(self, container, *, node):
        if node:
            container.as_root("mknod /dev/nvidia1 c 195 1")
        return container.set_access(with_companions(0, 1))

    def test_a_rule_and_a_node_from_mknod(self, bench):
        container = bench.healthy(0)
        bench.once()
        report = (self.add(container, node=True), bench.once())[1]
        assert (report.state(container), report.of(container)["excess"]) == ("ok", [])
        container.wipe()
        assert (bench.once().state(container), container.allowed()) == ("repaired", with_companions(0, 1))

    def test_the_daemon_finds_a_node_that_follows_the_rule(self, bench):
        container = bench.healthy(0)
        daemon = bench.daemon()
        self.add(container, node=False)
        wait_until(lambda: "excess-access" in daemon.log, lambda: daemon.log)
        for _ in range(3):  # other events must not use up the later looks
            container.set_access(with_companions(0, 1))
            time.sleep(0.02)
        container.as_root("mknod /dev/nvidia1 c 195 1")
        wait_until(lambda: b"[1,195,0,1]" in os.getxattr(container.path, RECORD), lambda: daemon.log)
        container.wipe().wait_for(with_companions(0, 1))

    @pytest.mark.parametrize("by", ["daemon", "once"])
    def test_a_node_that_is_found_only_at_the_wipe(self, bench, by):
        container = bench.healthy(0)
        if by == "daemon":
            bench.daemon(patch=timing.no_follow_ups())
        else:
            bench.once()
        self.add(container, node=False)
        bench.once()
        time.sleep(0.3)
        container.as_root("mknod /dev/nvidia1 c 195 1").wipe()
        if by == "once":
            bench.once()
        container.wait_for(with_companions(0, 1))

    def test_a_container_that_had_no_gpu(self, bench):
        container = bench.container(granted=(), mounted=[(bench.config, "/dev/other")])
        bench.configure(sweep_interval=0.1)
        daemon = bench.daemon()
        container.as_root("mknod /dev/nvidia1 c 195 1").set_access({"195:1"})
        wait_until(lambda: "info it has its devices" in daemon.log, lambda: daemon.log)
        container.wipe().wait_for({"195:1"})

    @pytest.mark.parametrize("flaw", ["no node", "another number", "a wildcard", "there at first sight"])
    def test_less_than_that(self, bench, flaw):
        container = bench.healthy(0)
        if flaw != "there at first sight":
            bench.once()
        container.as_root(
            {"no node": "true", "another number": "mknod /dev/nvidia1 c 195 2"}.get(flaw)
            or "mknod /dev/nvidia1 c 195 1"
        )
        container.set_access({*with_companions(0), "195:*" if flaw == "a wildcard" else "195:1"})
        bench.once()
        container.wipe()
        bench.once()
        assert container.allowed() == with_companions(0)

    def test_the_allocation_still_limits_it(self, bench):
        pod = bench.healthy(0, make=bench.pod, ids=[UUIDS[0]])
        bench.once()
        self.add(pod, node=True)
        assert bench.once().of(pod)["excess"] == ["195:1"]
        pod.wipe()
        bench.once()
        assert pod.allowed() == with_companions(0)


class TestChildCgroups:
    BOTH = with_companions(0, 1)

    def wait_for_the_record(self, container, key):
        wait_until(
            lambda: b'"%s":[]' % key not in os.getxattr(container.path, RECORD), f"a child under {key}"
        )

    @pytest.mark.parametrize("name", ["job", "jobs/one"])
    def test_one_that_was_narrowed_gets_back_what_it_had(self, v1, name):
        container = v1.healthy(0, 1)
        daemon = v1.daemon()
        child = container.child(name).start()
        self.wait_for_the_record(container, b"following")
        child.deny("195:1")
        self.wait_for_the_record(container, b"narrowed")
        container.deny(*self.BOTH).wait_for(self.BOTH)
        child.wait_for(with_companions(0))
        daemon.wait_for("containers", 1, state="repaired")

    def test_one_that_we_never_saw_healthy_gets_nothing(self, v1):
        container = v1.healthy(0, 1)
        child = container.child("job").start()
        container.deny(*self.BOTH)
        for _ in range(2):
            report = v1.once()
            assert (report.status, report.state(container)) == (2, "unknown")
            assert "child cgroup job" in report.messages(container)["unknown-child"]
            assert (container.allowed(), child.allowed()) == (self.BOTH, set())
        child.set_access(self.BOTH)
        assert v1.once().state(container) == "ok"

    def test_one_that_is_narrowed_while_a_parent_denies_another_gpu(self, v1):
        container = v1.healthy(0, 1)
        child = container.child("job").start()
        v1.once()
        v1.cgroup("/k8s.io").deny("195:0")
        v1.once()
        child.deny("195:1")
        v1.once()
        assert child.allowed() == with_companions()
