"""The promises, on hand-made cgroups of each version."""

import os
import shutil
import sys

import pytest

from tests.patches import faults, kernels, timing
from tests.support.guest import syscalls
from tests.support.waiting import wait_until
from tests.workbench import files, shapes, size
from tests.workbench.bench import Bench
from tests.workbench.cgroup import BASE, NVIDIA
from tests.workbench.files import UUIDS, with_companions

pytestmark = pytest.mark.kernel


@pytest.mark.cgroup_v1
@pytest.mark.cgroup_v2
def test_on_a_hybrid_host_both_hierarchies_must_allow():
    with Bench(1, 2) as bench:
        container = bench.gpu_container(1)
        for number in with_companions(1):
            container.write("devices.allow", *shapes.allow(number))
        assert container.allowed() == set()
        assert bench.once(dry_run=True).state(container) == "drifted"
        bench.daemon()
        for _ in range(3):
            wait_until(lambda: container.allowed() == with_companions(1), "the repair")
            container.wipe()


def test_grant_major_opens_every_gpu_and_says_so(bench):
    bench.configure(grant="major")
    container = bench.gpu_container(0)
    if container.version == 2:
        container.attach(shapes.runc(shapes.allow(*with_companions(0))))  # as the hook left it
    assert "wide-grant" in bench.once().codes
    assert container.allowed([*NVIDIA, "508:7", "511:1"]) == {*NVIDIA, "508:7"}


def test_excess_access_is_reported_and_left(bench):
    holder, bystander = bench.gpu_container(0), bench.container()
    for container in (holder, bystander):
        container.wipe(shapes.allow("195:3"))
    report = bench.once()
    assert report.of(holder)["excess"] == report.of(bystander)["excess"] == ["195:3"]
    assert (holder.allowed(), bystander.allowed()) == (with_companions(0, 3), {"195:3"})


def test_a_parents_denial_fails_the_repair_and_is_left(bench):
    parent = bench.cgroup("/k8s.io").wipe([*BASE, *shapes.allow("195:255", "508:*")])
    container = bench.gpu_container(0)
    before = parent.filter()
    report = bench.once()
    assert (report.status, report.state(container), report.of(container)["missing"]) == (
        1,
        "failed",
        ["195:0"],
    )
    assert "parent-denies" in report.codes
    assert parent.filter() == before


def test_a_container_that_was_read_before_its_hook_ran_is_read_again(bench):
    pod = bench.pod([UUIDS[0]], env=[f"NVIDIA_VISIBLE_DEVICES={UUIDS[0]}"], hook=True, mounted=())
    assert bench.daemon().metric('findings{code="hook-never-ran"}') == 1
    pod.stop()
    pod.start(bench.hook_mounts(0)).wait_for(with_companions(0))


@pytest.mark.parametrize("name", ["runc:[2:INIT]", "runc-rc93", "runc.amd64"])
def test_a_starting_container_is_left_until_it_runs(bench, tmp_path, name):
    container = bench.gpu_container(0)
    container.stop()
    runc_init = tmp_path / name
    runc_init.symlink_to(os.path.realpath(sys.executable))
    bench.daemon()
    container.start(bench.hook_mounts(0), program=runc_init)
    assert bench.once().of(container) is None
    assert container.allowed() == set()
    container.stop()
    container.start(bench.hook_mounts(0))
    wait_until(lambda: container.allowed() == with_companions(0), "the repair")


@pytest.mark.parametrize("where", ["below", "inside"])
def test_a_cgroup_that_holds_another_container_is_never_written(bench, where):
    outer = bench.gpu_container(0)
    if where == "below":
        bench.container(outer.name + "/{id}", wipe=False)
    else:
        files.write(outer.bundle.with_name("f" * 64) / "config.json", files.spec(outer.name))
    before = outer.filter()
    report = bench.once()
    assert (report.state(outer), outer.filter()) == ("failed", before)
    assert "shared-cgroup" in report.codes


def test_a_tenant_cannot_borrow_another_containers_bundle(bench):
    victim, tenant = bench.gpu_container(0), bench.container()
    session = bench.cgroup("/user.slice/user@1000.service")
    os.chown(session.path, 1000, 1000)
    places = (f"{tenant.name}/k8s.io", f"{session.name}/k8s.io", "/elsewhere")
    copies = [bench.cgroup(f"{place}/{victim.id}").wipe().start(bench.hook_mounts(0)) for place in places]
    report = bench.once()
    assert victim.allowed() == with_companions(0)
    assert [copy.allowed() for copy in copies] == [set()] * 3
    assert [report.state(copy) for copy in copies] == [None, None, "unknown"]


def test_only_mounts_from_the_hosts_dev_are_the_hooks(bench):
    asks = {"env": ["NVIDIA_VISIBLE_DEVICES=all"], "hook": True}
    forger = bench.container(**asks, mounted=[*bench.hook_mounts(0), ("forged", "/dev/nvidia1")])
    renamer = bench.container(
        **asks, mounted=[*bench.hook_mounts(0), (bench.dev / "nvidia0", "/dev/nvidia2")]
    )
    bench.once()
    assert forger.allowed() == renamer.allowed() == with_companions(0)


def test_a_prober_never_opens_a_forbidden_device(bench):
    container = bench.gpu_container(0)
    witness = bench.cgroup(container.name).start()
    # Each wipe comes as soon as the last is repaired, which would otherwise count as a fight.
    daemon = bench.daemon(patch=timing.no_repair_is_short_lived())
    repairs = size(200, 10_000)
    with witness.watching(["195:1", "195:2", "195:3", "195:254", "511:1", "1:9"]) as seen:
        for number in range(repairs):
            # A runtime's rewrite leaves one program, so that nothing would cover a gap in our swap.
            if container.version == 2 and number % 2:
                container.replace_programs()
            else:
                container.wipe()
            wait_until(lambda: container.allowed(["195:0", "508:1"]) == {"195:0", "508:1"}, "the repair")
    print(f"\n{repairs} repairs, {seen}")
    assert seen["allowed"] == 0
    assert seen["rounds"] > 0
    assert daemon.metric('repairs_total{result="repaired"}') >= repairs / 2


class TestV1:
    def test_two_partial_rules_do_not_add_up(self, v1):
        container = v1.gpu_container(0).wipe(
            [*shapes.allow("195:0", access="r"), *shapes.allow("195:*", access="w")]
        )
        assert "195:0" in v1.once(dry_run=True).of(container)["missing"]
        v1.once()
        assert container.allowed() == with_companions(0)

    def test_a_denial_hidden_behind_allow_all_is_found(self, v1):
        container = v1.gpu_container(0, wipe=False)
        assert v1.once().state(container) == "ok"
        container.deny(*with_companions(0))
        assert set(v1.once(dry_run=True).of(container)["missing"]) == with_companions(0)
        assert v1.once().state(container) == "repaired"
        container.write("devices.deny", "c 195:* rwm")
        assert v1.once().state(container) == "failed"
        assert container.allowed() == {files.UVM, files.UVM_TOOLS}

    def test_without_mknod_the_hosts_nodes_serve_the_probe(self, v1):
        container = v1.gpu_container(0, wipe=False)
        container.deny(*with_companions(0))
        patch = kernels.without_mknod()
        assert v1.cli("once", "--dry-run", patch=patch).returncode == 1
        (v1.dev / "nvidia0").unlink()
        assert v1.cli("once", "--dry-run", patch=patch).returncode == 2

    def test_a_parents_passing_denial_is_noticed(self, v1):
        parent = v1.cgroup("/k8s.io")
        container = v1.gpu_container(0)
        daemon = v1.daemon()
        parent.write("devices.deny", "c 195:0 rwm")
        daemon.wait_for('containers{state="failed"}', 1)
        parent.write("devices.allow", "c 195:0 rwm")
        wait_until(lambda: container.allowed() == with_companions(0), "the repair")

    def test_a_wipe_while_the_children_are_read_does_not_pass_for_narrowing(self, v1):
        container = v1.healthy(0)
        child = container.child("a").start()
        v1.once()
        patch = timing.denies_before_reading_children(container.path, sorted(with_companions(0)))
        v1.cli("once", patch=patch)
        v1.once()
        assert container.allowed() == child.allowed() == with_companions(0)

    def test_children_follow_unless_the_container_narrowed_them(self, v1):
        container = v1.gpu_container(0).wipe([*BASE, *shapes.allow(*with_companions(0), access="rw")])
        follower, narrowed, nested = (container.child(name).start() for name in ("a", "b", "d" * 64))
        grandchild = follower.child("c").start()
        narrowed.write("devices.deny", "c 195:0 rwm")
        v1.daemon()
        container.deny(*with_companions(0))
        grandchild.wait_for(with_companions(0))
        assert container.allowed() == follower.allowed() == nested.allowed() == with_companions(0)
        assert "195:0" not in narrowed.allowed()


class TestV2:
    def test_a_program_that_allows_is_never_patched(self, v2):
        container = v2.gpu_container(0, wipe=False)
        container.attach(shapes.hooked(shapes.allow(*with_companions(0), access="rw"), shapes.runc(BASE)))
        [hooks] = container.programs()
        container.wipe()
        v2.once()
        assert container.allowed() == with_companions(0)
        assert container.programs()[0] == hooks

    @pytest.mark.parametrize("shape", ["runc", "systemd"])
    def test_a_third_partys_restriction_outlives_reloads(self, v2, shape):
        container = v2.gpu_container(0, wipe=False)
        container.attach(
            shapes.SHAPES[shape](shapes.allow("1:3")), name="auditor" if shape == "systemd" else ""
        )
        for _ in range(3):
            container.wipe()
            v2.once()
        assert container.allowed(["1:3", "1:5", "195:0"]) == {"1:3", "195:0"}
        assert len(container.programs()) == 2

    @pytest.mark.parametrize("in_turn", [False, True])
    def test_stacked_programs_in_systemds_shape_all_stay_in_force(self, v2, in_turn):
        container = v2.gpu_container(0, wipe=False)
        for numbers in (["1:3"], ["1:3", "1:5"]):
            container.attach(shapes.systemd(shapes.allow(*numbers)))
            if in_turn:
                v2.once()
        for _ in range(2):
            v2.once()
        assert container.allowed(["1:3", "1:5", "195:0"]) == {"1:3", "195:0"}

    def test_a_nameless_systemd_program_is_never_the_only_filter(self, v2):
        container = v2.gpu_container(0, wipe=False).wipe(name="")
        v2.once()
        container.wipe([*BASE, *shapes.allow("1:9", *with_companions(0))], name="")
        v2.once()
        container.detach()  # as on a reload, up to systemd 249
        assert container.allowed(["1:8", "1:9", "195:0", "195:1"]) == {"1:9", "195:0"}

    @pytest.mark.parametrize("patch", [(), kernels.without_replace()], ids=["replace", "no-replace"])
    def test_a_cgroup_that_a_runtime_has_filled_is_repaired(self, v2, patch):
        container = v2.gpu_container(0, wipe=False)
        for _ in range(64):
            container.attach(shapes.runc(BASE))
        assert v2.cli("once", patch=patch).returncode == 0
        assert (container.allowed(), len(container.programs())) == (with_companions(0), 1)

    def test_a_cgroup_full_of_different_programs_fails_untouched(self, v2):
        container = v2.gpu_container(0, wipe=False)
        for minor in range(64):
            container.attach(shapes.runc(shapes.allow(f"7:{minor}")))
        before = container.programs()
        assert (v2.once().state(container), container.programs()) == ("failed", before)

    def test_a_link_fails_untouched(self, v2):
        container = v2.gpu_container(0, wipe=False)
        program = syscalls.load(shapes.runc(BASE))
        link = syscalls.link(container.path, program)
        try:
            before = container.programs()
            report = v2.once()
            assert (report.status, report.state(container), container.programs()) == (1, "failed", before)
            assert "through a link" in str(report["findings"])
        finally:
            os.close(link)
            os.close(program)

    @pytest.mark.parametrize(
        ("code", "name"),
        [(shapes.op(0x85, value=15) + shapes.ALLOW_ALL, ""), (shapes.ALLOW_ALL, "gpu_cgroup_fix")],
        ids=["helper-call", "mark-of-another-format"],
    )
    def test_a_program_that_is_not_understood_leaves_it_unknown(self, v2, code, name):
        container, other = v2.gpu_container(0), v2.gpu_container(1)
        container.attach(code, name)
        before = container.programs()
        report = v2.once()
        assert (report.status, report.state(container), container.programs()) == (2, "unknown", before)
        assert other.allowed() == with_companions(1)

    @pytest.mark.parametrize(
        "patch", [kernels.hidden_programs(), kernels.refused_programs()], ids=["hardened", "selinux"]
    )
    def test_an_unreadable_program_leaves_it_unknown(self, v2, patch):
        container = v2.gpu_container(0)
        before = container.programs()
        daemon = v2.daemon(patch=patch)
        assert (
            daemon.metric('containers{state="unknown"}')
            == daemon.metric('findings{code="unreadable-filter"}')
            == 1
        )
        assert container.programs() == before

    def test_marks_of_format_1_are_still_read(self, v2):
        """Built by hand from the documented format, as an earlier release left it."""
        words = [0x47435247, 1, 1, 2**30, 5, 0, 1, 2, 300, 0]  # systemd's; one uvm grant on major 300
        mark = b"".join(shapes.op(0xB4, value=word) for word in words)
        prefix = shapes.hooked(shapes.allow("300:0"), shapes.op(0xB4, value=words[0]))
        container = v2.gpu_container(0, wipe=False)
        container.attach(mark + prefix + shapes.systemd(BASE), "gpu_cgroup_fix")
        assert container.allowed(["300:0"])
        v2.once()
        assert container.allowed([*NVIDIA, "300:0", "1:3"]) == {"1:3", *with_companions(0)}
        container.wipe(shapes.allow("1:9"))
        v2.once()
        assert (container.allowed(["1:9"]), len(container.programs())) == ({"1:9"}, 1)


def test_notes_of_format_1_are_still_read(v1):
    container = v1.gpu_container(0).wipe(shapes.allow("300:0", "301:0"))
    os.setxattr(
        container.path, "trusted.gpu-cgroup-reconciler", b'{"v":1,"filter":[[2,300,0]],"unit":[],"held":[]}'
    )
    v1.once()
    assert container.allowed(["300:0", "301:0"]) == {"301:0"}


@pytest.mark.parametrize("how", ["annotation", "exclude"])
def test_an_opted_out_container_is_ignored(bench, how):
    annotations = {"gpu-cgroup-reconciler/ignore": "true"} if how == "annotation" else {}
    pod = bench.pod([UUIDS[0]], annotations=annotations)
    bench.configure(exclude=["ml/train*"] if how == "exclude" else [])
    report = bench.once()
    assert (report.status, report.state(pod), pod.allowed()) == (0, "ignored", set())


def test_selftest_passes_and_leaves_nothing(bench):
    result = bench.cli("selftest")
    assert result.returncode == 0, result.stderr
    assert "another GPU is still denied" in result.stdout
    assert not [path for top in bench.tops.values() for path in top.iterdir() if path.is_dir()]


def test_selftest_fails_when_the_repair_does_nothing(bench):
    result = bench.cli("selftest", patch=faults.repairs_do_nothing())
    assert (result.returncode, "FAILED" in result.stdout) == (2, True)


def test_a_node_without_a_driver_is_normal(bench):
    container = bench.gpu_container(0)
    files.unload_driver(bench.proc)
    shutil.rmtree(container.bundle)
    result = bench.cli("once")
    assert (result.returncode, "no NVIDIA driver" in result.stdout) == (0, True)
    assert container.allowed() == set()
