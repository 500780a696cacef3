"""A container gets back what it really had: no more, and no less. Each test starts it healthy."""

import os

import pytest

from tests.workbench import files, shapes
from tests.workbench.bench import TOOLKIT
from tests.workbench.cgroup import BASE, CAPS, EVERY, NVIDIA
from tests.workbench.files import INSTANCES, UUIDS, cap_minor, with_companions

pytestmark = pytest.mark.kernel

ALL = (0, 1, 2, 3)
INSTANCE_NODES = [f"nvidia-caps/nvidia-cap{minor}" for minor in INSTANCES]
INSTANCE_CAPS = {f"511:{minor}" for minor in INSTANCES}
MIG = "MIG-22222222-aaaa-5000-8000-000000000002"


def under_no_cgroups(bench, *minors, **options):
    bench.set_toolkit(no_cgroups=True)
    return bench.healthy(*minors, variable="all", granted=(), **options)


def mig_monitor(bench):
    """With the whole of /dev/nvidia-caps, the hook allows every capability of each GPU."""
    every = {f"511:{minor}" for minor in range(3, cap_minor(4, 0))}
    return bench.healthy(
        *ALL,
        env=["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_MIG_MONITOR_DEVICES=all"],
        caps=["CAP_SYS_ADMIN"],
        mounted=bench.hook_mounts(*ALL) + bench.hook_mounts(more=["nvidia-caps"]),
        granted={*with_companions(*ALL), "511:2", *every},
    )


class TestNothingMore:
    def test_a_request_that_the_toolkit_refused(self, bench):
        bench.set_toolkit(hardened=True)
        container = bench.healthy(variable="all", mounted=(), granted=())
        report = bench.once()
        assert "envvar-when-unprivileged" in report.messages(container)["toolkit-refused"]
        assert (report.status, container.allowed()) == (0, set())

    def test_an_allocation_that_never_arrived(self, bench):
        pod = bench.pod([UUIDS[1]], env=[f"NVIDIA_VISIBLE_DEVICES={UUIDS[1]}"], mounted=(), granted=())
        report = bench.once()
        assert (report.state(pod), list(report.messages(pod))) == ("ignored", ["hook-never-ran"])
        assert bench.daemon().metric('findings{code="hook-never-ran"}') == 1
        assert pod.allowed() == set()

    def test_half_of_an_allocation(self, bench):
        pod = bench.healthy(0, make=bench.pod, ids=UUIDS[:2]).wipe()
        assert "/dev/nvidia1" in bench.once().messages(pod)["allocation-not-given"]
        assert pod.allowed() == with_companions(0)

    def test_another_gpu_than_the_allocated_one(self, bench):
        pod = bench.healthy(0, make=bench.pod, ids=[UUIDS[1]])
        assert bench.once().of(pod)["excess"] == ["195:0"]
        pod.wipe()
        report = bench.once()
        assert (report.status, report.state(pod), pod.allowed()) == (2, "unknown", with_companions())
        assert "allocation-not-given" in report.messages(pod)

    def test_no_cgroups(self, bench):
        container = under_no_cgroups(bench, *ALL).wipe()
        report = bench.once()
        assert (report.state(container), list(report.messages(container))) == ("ignored", ["no-cgroups"])
        assert bench.once(container.id, trust_mounts=True).state(container) == "ignored"
        assert container.allowed() == set()

    @pytest.mark.parametrize("change", ["rewritten", "removed", "an older file moved there"])
    def test_no_cgroups_that_is_turned_off_later(self, bench, change):
        older = bench.root / "older.toml"
        older.write_text("")
        os.utime(older, (1, 1))
        recorded = under_no_cgroups(bench, *ALL)
        bench.once()
        unseen = under_no_cgroups(bench, *ALL)
        bench.set_toolkit(no_cgroups=change != "rewritten")
        if change == "removed":
            (bench.root / TOOLKIT).unlink()
        elif change != "rewritten":
            older.replace(bench.root / TOOLKIT)
        report = bench.once()
        assert (recorded.allowed(), unseen.allowed()) == (set(), set())
        assert report.state(recorded) == "ignored"
        assert report.state(unseen) == ("unknown" if unseen.version == 1 else "ignored")

    def test_a_mount_that_the_hooks_program_has_no_rule_for(self, v2):
        container = v2.healthy(0, 1, granted=with_companions(0)).wipe()
        v2.once()
        assert container.allowed() == with_companions(0)

    def test_a_rule_that_no_mount_goes_with(self, bench):
        container = bench.healthy(0, granted=with_companions(0, 1))
        assert bench.once().of(container)["excess"] == ["195:1"]
        container.wipe()
        bench.once()
        assert container.allowed() == with_companions(0)

    @pytest.mark.parametrize(
        "name", ["nvidia-caps/nvidia-cap1", "nvidia-caps-imex-channels/channel1", "nvidia1"]
    )
    def test_a_device_under_another_drivers_name(self, bench, name):
        container = bench.container(devices={f"/dev/{name}": files.UVM_TOOLS}, granted=()).wipe()
        bench.once()
        assert container.allowed([*EVERY, "234:1"]) == {files.UVM_TOOLS}

    def test_capabilities_do_not_follow_a_moved_major(self, bench):
        caps = {"/dev/" + INSTANCE_NODES[0]: f"511:{INSTANCES[0]}", "/dev/gdrdrv": "241:0"}
        container = bench.healthy(1, devices=caps)
        bench.once()
        container.wipe()
        # Their old numbers pass to other drivers of NVIDIA's.
        moved = {"nvidia-caps": 300, "nvidia-nvswitch": 511, "gdrdrv": 301, "nvidia-caps-imex-channels": 241}
        files.load_driver(bench.proc, files.MAJORS | moved)
        report = bench.once()
        numbers = [*NVIDIA, f"300:{INSTANCES[0]}", "301:0", *caps.values()]
        assert (report.state(container), container.allowed(numbers)) == ("unknown", with_companions(1))
        assert "stale-container-node" in report.messages(container)

    @pytest.mark.parametrize("destination", ["/dev/nvidia1", "/link-to-dev/nvidia1", "/link-to-the-node"])
    def test_a_users_mount_with_the_hooks_flags(self, bench, destination):
        container = bench.healthy(0, 1, mounts=[("/dev/nvidia1", destination)], granted=with_companions(0))
        container.erase()
        assert bench.once().state(container) == "repaired"
        assert container.allowed() == with_companions(0)

    def test_the_runtimes_mount_of_a_read_only_device(self, bench):
        mounted = [*bench.hook_mounts(0), (bench.dev / "nvidia1", "/dev/nvidia1", "plain")]
        container = bench.healthy(0, mounted=mounted, devices={"/dev/nvidia1": "195:1"}, access="r").erase()
        assert (bench.once().state(container), container.allowed()) == ("repaired", with_companions(0))

    @pytest.mark.parametrize("flaw", ["user namespace", "other flags", "no hook"])
    def test_a_mount_that_may_not_be_a_hooks_needs_its_rule(self, bench, flaw):
        plain = [(*mount, "plain") for mount in bench.hook_mounts(0)]
        options = {"other flags": {"mounted": plain}, "no hook": {"hook": False}}.get(flaw, {})
        seen, unseen = (bench.healthy(0, make=bench.pod, ids=[UUIDS[0]], **options) for _ in range(2))
        if flaw == "user namespace":
            seen.tell("userns"), unseen.tell("userns")
        unseen.erase()
        bench.once()
        seen.erase()
        report = bench.once()
        assert (seen.allowed(), unseen.allowed()) == (with_companions(0), set())
        assert (report.status, set(report.of(unseen)["in_doubt"])) == (2, with_companions(0))
        assert bench.once(unseen.id, trust_mounts=True).state(unseen) == "repaired"

    def test_children_that_a_healthy_container_narrowed(self, v1):
        devices = {f"/dev/nvidia{minor}": f"195:{minor}" for minor in (0, 1)}
        container = v1.container(devices=devices, granted=())
        children = [container.child(name).start() for name in "ab"]
        for child, number in zip(children, ("195:1", "195:0"), strict=True):
            child.write("devices.deny", f"c {number} rwm")
        assert v1.once().state(container) == "ok"
        assert [child.allowed() for child in children] == [{"195:0"}, {"195:1"}]

        # A later process, which has only the record, does not take them for victims of this loss.
        for number in devices.values():
            container.write("devices.deny", f"c {number} rwm")
        v1.once()
        assert container.allowed() == {"195:0", "195:1"}
        assert all(
            child.allowed() <= had for child, had in zip(children, ({"195:0"}, {"195:1"}), strict=True)
        )

    @pytest.mark.parametrize(
        "before", ['match = "/k8s.io"\ngpus = []', 'match = "/other"'], ids=["edited", "new"]
    )
    def test_a_config_entry_over_a_running_container(self, bench, before):
        outer = bench.cgroup("/k8s.io").wipe()
        nested = bench.container(wipe=False)
        bench.configure(f"[[cgroups]]\n{before}")
        daemon = bench.daemon()
        bench.configure('[[cgroups]]\nmatch = "/k8s.io"\ngpus = ["all"]')
        filter_before = outer.filter()
        daemon.reload()
        daemon.wait_for('findings{code="shared-cgroup"}', 1)
        assert (outer.filter(), nested.allowed()) == (filter_before, set())


class TestNothingLess:
    @pytest.mark.parametrize("loss", ["wipe", "erase"])
    def test_each_way_of_being_given_a_device(self, bench, loss):
        infiniband = {"/dev/infiniband/uverbs0": "231:192", "/dev/infiniband/rdma_cm": "10:58"}
        imex = ["nvidia-caps-imex-channels/channel3"]
        containers = [
            bench.healthy(
                **bench.by_hook(*ALL, variable="all", nodes=INSTANCE_NODES),
                granted=with_companions(*ALL) | INSTANCE_CAPS,
            ),
            bench.healthy(*ALL, variable="all", devices={"/dev/nvidia0": "195:0"}),
            bench.healthy(1, env=[f"DOCKER_RESOURCE_GPU={UUIDS[1]}"]),
            bench.healthy(2, env=[], hook="/opt/site/gpu-hook"),
            bench.healthy(0, devices=infiniband | {"/dev/dri/card1": "226:1"}),
            bench.healthy(**bench.by_hook(0, nodes=imex), granted={*with_companions(0), "234:3"}),
            bench.healthy(0, mounts=[("/dev", "/dev")]),
            bench.healthy(variable="none"),
        ]
        numbers = [*EVERY, *infiniband.values(), "226:1"]
        had = [container.allowed(numbers) for container in containers]
        for container in containers:
            assert not getattr(container, loss)().allowed(numbers)
        report = bench.once()
        assert [container.allowed(numbers) for container in containers] == had
        assert (report.status, {report.state(container) for container in containers}) == (0, {"repaired"})
        assert [bench.once().state(container) for container in containers[4:5]] == ["ok"]

    def test_ctr_runs_the_cli_whatever_the_toolkits_config_says(self, bench):
        bench.set_toolkit(no_cgroups=True)
        arguments = ["containerd", "oci-hook", "--", "/usr/bin/nvidia-container-cli", "configure"]
        ctr = {"env": [], "hook": "/usr/bin/containerd"}
        container = bench.healthy(2, **ctr, hook_args=arguments).erase()
        closed = bench.healthy(2, **ctr, hook_args=[*arguments, "--no-cgroups"], granted=()).erase()
        bench.once()
        assert (container.allowed(), closed.allowed()) == (with_companions(2), set())

    @pytest.mark.parametrize("seen_before", [True, False])
    def test_mig_monitoring(self, bench, seen_before):
        container = mig_monitor(bench)
        numbers = [*EVERY, "511:3", "511:542", "511:543"]
        had = container.allowed(numbers)
        if seen_before:
            assert bench.once().state(container) == "ok"
        container.wipe()
        report = bench.once()
        if container.version == 1 and not seen_before:
            assert (report.status, report.state(container)) == (2, "unknown")
            assert report.of(container)["in_doubt"] == ["511:*"]
            assert container.allowed(numbers) == {*with_companions(*ALL), "511:2"}
            report = bench.once(container.id, trust_mounts=True)
        assert (report.state(container), container.allowed(numbers)) == ("repaired", had)
        assert len(report.of(container)["expected"]) == 7 + 541

    @pytest.mark.parametrize("setting", ["hardened", "no_cgroups"])
    def test_a_config_that_changed_after_the_start(self, bench, setting):
        bench.set_toolkit()
        recorded = bench.healthy(0)
        bench.once()
        unseen, erased = bench.healthy(1), bench.healthy(2)
        allotted = bench.healthy(2, 3, make=bench.pod, ids=[UUIDS[3]])
        bench.set_toolkit(**{setting: True})
        unseen.wipe()
        for container in (recorded, erased, allotted):
            container.erase()
        report = bench.once()
        assert (recorded.allowed(), allotted.allowed()) == (with_companions(0), set())
        assert report.state(allotted) == "unknown"
        assert unseen.allowed() == (with_companions(1) if unseen.version == 2 else set())
        assert (report.status, report.state(erased), erased.allowed()) == (2, "unknown", set())
        assert "config has changed" in report.messages(erased)["unproven-devices"]

    def test_the_operator_vouches_for_one_container_and_the_daemon_takes_over(self, bench):
        vouched, other = bench.healthy(0).erase(), bench.healthy(1).erase()
        bench.set_toolkit()
        daemon = bench.daemon()
        assert (
            daemon.metric('containers{state="unknown"}')
            == daemon.metric('findings{code="unproven-devices"}')
            == 2
        )
        assert bench.cli("once", "--trust-mounts").returncode == 2
        assert bench.cli("once", vouched.id[:12], "--trust-mounts", "--dry-run").returncode == 1
        assert bench.once().state(vouched) == "unknown"

        assert bench.cli("once", vouched.id[:12], "--trust-mounts").returncode == 0
        assert (vouched.allowed(), other.allowed()) == (with_companions(0), set())
        vouched.wipe().wait_for(with_companions(0))

    def test_an_unreadable_toolkit_config_matters_only_where_a_trace_is_gone(self, bench):
        files.write(bench.root / TOOLKIT, "not toml")
        healthy, erased = bench.healthy(0), bench.healthy(1).erase()
        report = bench.once()
        assert (report.state(healthy), report.state(erased), erased.allowed()) == ("ok", "unknown", set())

    def test_a_mount_that_is_gone(self, bench):
        pod = bench.healthy(0, 1, make=bench.pod, ids=[UUIDS[1]]).tell("unmount")
        unnamed = bench.healthy(2).tell("unmount")
        bench.once()
        pod.wipe(), unnamed.wipe()
        report = bench.once()
        assert pod.allowed() == with_companions(1)
        assert (report.state(unnamed), unnamed.allowed()) == ("unknown", set())

    def test_a_new_root_and_a_loss_before_our_first_sight(self, bench):
        pod = bench.healthy(1, make=bench.pod, ids=[UUIDS[1]]).tell("chroot").erase()
        assert (bench.once().state(pod), bench.cgroup(pod.name).start().allowed()) == ("unknown", set())
        bench.once(pod.id, trust_mounts=True)
        assert bench.cgroup(pod.name).start().allowed() == with_companions(1)

    def test_a_driver_root_that_was_mounted_again(self, bench):
        forged = [("forged", "/dev/nvidia1")]
        pod = bench.healthy(1, make=bench.pod, ids=[UUIDS[1]], mounted=forged)
        late = bench.healthy(1, make=bench.pod, ids=[UUIDS[1]], mounted=forged).erase()
        bench.once()
        pod.wipe()
        assert bench.once().state(late) == "unknown"
        assert (pod.allowed(), late.allowed()) == (with_companions(1), set())

    def test_a_guest_with_a_wildcard_and_last_boots_uvm_major(self, bench):
        bench.configure('[[cgroups]]\nmatch = "/lxc.payload.*"')
        guest = bench.cgroup("/lxc.payload.a").create([*BASE, *shapes.allow("195:*", "243:*")]).start()
        assert bench.once().state(guest) == "repaired"
        assert guest.allowed([*NVIDIA, *CAPS]) == set(NVIDIA)

    def test_volcanos_second_entry(self, bench):
        pod = bench.healthy(2, make=bench.pod).wipe()
        bench.allocate(
            files.entry(
                pod.uid, [f"{UUIDS[2]}-0"], files.response(UUIDS[2]), resource="volcano.sh/vgpu-number"
            ),
            files.entry(pod.uid, [f"{UUIDS[0]}-memory-17"], "", resource="volcano.sh/vgpu-memory"),
        )
        assert (bench.once().state(pod), pod.allowed()) == ("repaired", with_companions(2))

    def test_a_mig_pod_under_cdi_with_no_nvml(self, bench):
        devices = {"/dev/nvidia1": "195:1", "/dev/nvidiactl": files.CONTROL}
        devices |= {f"/dev/nvidia-caps/nvidia-cap{minor}": f"511:{minor}" for minor in INSTANCES[:2]}
        answer = files.response("void", cdi=[f"k8s.device-plugin.nvidia.com/gpu={MIG}"])
        pod = bench.pod([MIG], answer, devices=devices, granted=()).wipe()
        report = bench.once()
        assert (report.status, report.state(pod), pod.allowed(EVERY)) == (
            0,
            "repaired",
            set(devices.values()),
        )

    def test_a_gpu_that_root_adds_to_a_running_container(self, v1):
        container = v1.healthy(0, 1, granted=with_companions(0))
        v1.set_toolkit()
        daemon = v1.daemon()
        container.write("devices.allow", "c 195:1 rw")
        daemon.wait_for('containers{state="ok"}', 1)
        container.wipe().wait_for(with_companions(0, 1))
