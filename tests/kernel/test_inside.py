"""What `explain` and `doctor` see from the container's side."""

import json
import os
import struct
import subprocess
from pathlib import Path

import pytest
from inotify_simple import INotify, flags

from tests.support.report import Report
from tests.support.waiting import PATIENCE
from tests.workbench import files
from tests.workbench.files import CONTROL, UUIDS, with_companions

pytestmark = pytest.mark.kernel

DRIVER, OLDER, NEWER = "550.54.15", "535.104.05", "570.86.10"
LIB = f"usr/lib/{os.uname().machine}-linux-gnu"
VIDEO, MAPPED = 44, 100_000
BESIDE_THE_POINT = {"no-kubelet", "no-docker"}


def run(bench, *arguments, **options):
    return Report.printed_by(bench.cli(*arguments, "-o", "json", **options))


def found(bench, container):
    """Its findings in `explain`, by code."""
    report = bench.explain(container.id)
    assert (report.status, report.state(container)) == (0, "ok")
    return {
        f["code"]: f"{f['message']} > {f['hint']}" for f in report.findings if f["container"] == container.id
    }


def start(bench, *, env=(), **options):
    """Healthy, with GPU 0 from the hook and a root of its own."""
    return bench.healthy(0, env=[f"NVIDIA_VISIBLE_DEVICES={UUIDS[0]}", *env], **options).tell("enter")


def in_spec(bench, nodes, **options):
    """As a runtime leaves it after CDI or --device. `nodes` maps names in its /dev to numbers."""
    container = bench.container(
        devices={f"/dev/{name}": number for name, number in nodes.items()},
        mounted=[(bench.config, "/dev/unused", "plain")],  # with a mount it gets a /dev of its own
        granted=options.pop("granted", ()),
        **options,
    ).tell("enter")
    for name, number in nodes.items():
        files.make_node(dev_of(container) / name, number)
    return container


def dev_of(container):
    return Path(f"/proc/{container.process.pid}/root/dev")


def test_each_fault_is_named_by_explain_and_doctor_and_changes_no_state(bench):
    no_uvm = in_spec(bench, {"nvidia1": "195:1", "nvidiactl": CONTROL})
    install(bench, "opt/old", "libnvidia-ml", OLDER)
    old_library = start(bench, env=["LD_LIBRARY_PATH=/opt/old"], make=bench.pod, ids=UUIDS[:1])
    closed = start(bench)
    become(bench, closed, "1000 1000")
    sound = start(bench)
    faults = {no_uvm: "missing-uvm", old_library: "driver-mismatch", closed: "node-permissions"}

    report = run(bench, "doctor")

    assert (report.status, {entry["state"] for entry in report.containers}) == (0, {"ok"})
    assert report.codes - BESIDE_THE_POINT == set(faults.values())
    for container, code in faults.items():
        label = "ml/trainer/main" if container is old_library else container.id[:12]
        assert report.messages(container)[code].startswith(f"{label}: ")
        text = bench.cli("explain", container.id).stdout
        assert (code in text, "Nothing to do" in text) == (True, False)
    assert "Nothing to do" in bench.cli("explain", sound.id).stdout
    assert bench.once().codes <= BESIDE_THE_POINT


class TestMissingNodes:
    def test_uvm_is_missed_only_where_cuda_is_wanted(self, v2):
        def without_uvm(**options):
            mounted = v2.hook_mounts(0, more=["nvidiactl"])
            return start(v2, mounted=mounted, granted={"195:0", CONTROL}, **options)

        def by_cli(*words):
            return without_uvm(hook="/usr/bin/containerd", hook_args=["nvidia-container-cli", *words])

        wanting = [without_uvm(), without_uvm(env=["NVIDIA_DRIVER_CAPABILITIES=utility, compute"])]
        wanting.append(by_cli("--utility", "--compute"))
        without_uvm(env=["NVIDIA_DRIVER_CAPABILITIES=utility"])
        by_cli("--utility")
        in_spec(v2, {"nvidiactl": CONTROL})
        in_spec(v2, {"nvidia0": "195:0", "nvidiactl": CONTROL, "nvmap": "10:55"})
        in_spec(v2, {"nvidia0": "195:0", "nvidiactl": CONTROL}, mounts=[("/dev/null", "/dev/nvidia-uvm")])

        report = run(v2, "doctor")

        assert report.codes - BESIDE_THE_POINT == {"missing-uvm"}
        assert {f["container"] for f in report.findings} - {None} == {each.id for each in wanting}

    def test_the_advice_depends_on_whether_the_host_has_uvm(self, v2):
        container = in_spec(v2, {"nvidia0": "195:0", "nvidiactl": CONTROL})
        assert "nvidia-modprobe" not in found(v2, container)["missing-uvm"]
        (v2.dev / "nvidia-uvm").unlink()
        assert "nvidia-modprobe" in found(v2, container)["missing-uvm"]
        files.load_driver(v2.proc, {})
        assert "not loaded" in found(v2, container)["missing-uvm"]

    def test_a_gpu_without_the_control_node(self, v2):
        container = in_spec(v2, {"nvidia0": "195:0", "nvidia-uvm": files.UVM})
        assert "no /dev/nvidiactl" in found(v2, container)["missing-node"]

    def test_a_node_that_was_removed_or_replaced(self, v2):
        nodes = {"nvidia0": "195:2", "nvidia3": "195:3", "nvidiactl": CONTROL, "nvidia-uvm": files.UVM}
        container = in_spec(v2, nodes)
        assert found(v2, container) == {}, "a node may have another name than the host's"
        (dev_of(container) / "nvidia3").unlink()
        (dev_of(container) / "nvidia-uvm").unlink()
        (dev_of(container) / "nvidia-uvm").touch()
        assert "given /dev/nvidia3, /dev/nvidia-uvm, but" in found(v2, container)["missing-node"]

    def test_a_rule_alone_promises_no_node(self, v2):
        rule = {"allow": True, "type": "c", "major": 195, "access": "rwm"}
        assert found(v2, in_spec(v2, {}, rules=[rule], granted=["195:*"])) == {}

    def test_a_privileged_agent_is_judged_only_if_it_has_the_drivers_libraries(self, v2):
        nodes = {"nvidia0": "195:0", "nvidiactl": CONTROL}
        agent = in_spec(
            v2, nodes, access="m", rules=[{"allow": True, "access": "rwm"}], granted=nodes.values()
        )
        assert found(v2, agent) == {}
        install(v2, LIB, "libcuda", DRIVER)
        assert list(found(v2, agent)) == ["missing-uvm"]


class TestStaleNodes:
    def test_a_node_that_the_container_made_with_an_old_major(self, v2):
        container = in_spec(v2, {"nvidia0": "195:0", "nvidiactl": CONTROL, "nvidia-uvm": files.UVM})
        files.make_node(dev_of(container) / "nvidia-uvm", "243:0")
        assert "/dev/nvidia-uvm (243:0, now 508:0)" in found(v2, container)["stale-container-node"]

    def test_a_moved_major_is_reported_once(self, v2):
        nodes = {"nvidia0": "195:0", "nvidiactl": CONTROL, "nvidia-uvm": "500:0"}
        container = in_spec(v2, nodes, granted=[files.UVM])
        codes = [f["code"] for f in run(v2, "explain", container.id).findings if f["container"]]
        assert codes == ["stale-container-node"]


def become(bench, container, credentials):
    files.write(bench.root / "user", credentials)
    if (image := bench.root / "image" / bench.root.relative_to("/")).exists():
        files.write(image / "user", credentials)
    container.tell("become")


def acl(*entries):
    """For a file of mode 0660, with these (tag, access, id) added."""
    entries = sorted([(0x01, 6, 0), (0x04, 6, 0), (0x10, 6, 0), (0x20, 0, 0), *entries])
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


# The process's credentials, what else is done to it, the node's mode, owner and ACL, and whether it opens.
ACCESS = {
    "root": ("0 0", "", 0o660, (5, VIDEO), None, True),
    "root-without-capabilities": ("0 0", "drop", 0o660, (5, VIDEO), None, False),
    "user": ("1000 1000", "", 0o660, (0, VIDEO), None, False),
    "user-that-may-only-read": ("1000 1000", "", 0o664, (0, VIDEO), None, False),
    "user-in-the-group": (f"1000 1000 7 {VIDEO}", "", 0o660, (0, VIDEO), None, True),
    "group-that-is-shut-out": (f"1000 {VIDEO}", "", 0o606, (0, VIDEO), None, False),
    "user-in-the-acl": ("1000 1000", "", 0o660, (0, VIDEO), acl((0x02, 6, 1000)), True),
    "group-in-the-acl": ("1000 1000 7", "", 0o660, (0, VIDEO), acl((0x08, 6, 7)), True),
    "member-that-the-acl-shuts-out": (f"1000 {VIDEO}", "", 0o660, (0, VIDEO), acl((0x02, 4, 1000)), False),
    "mapped-root": (f"0 0 {VIDEO}", "userns", 0o660, (0, VIDEO), None, False),
    "mapped-root-and-open-node": ("0 0", "userns", 0o666, (0, 0), None, True),
    "mapped-root-and-mapped-node": ("0 0", "userns", 0o600, (MAPPED + 5, MAPPED + 5), None, True),
    "mapped-root-and-half-mapped-node": ("0 0", "userns", 0o600, (MAPPED + 5, 0), None, False),
}


class TestClosedNodes:
    @pytest.mark.parametrize("case", ACCESS)
    def test_the_finding_agrees_with_the_kernel(self, v2, case):
        credentials, action, mode, owner, entries, opens = ACCESS[case]
        v2.root.chmod(0o755)
        container = v2.healthy(0)
        assert container.allowed(["195:0"])
        for name in ("nvidiactl", "nvidia-uvm"):
            (v2.dev / name).chmod(0o666)
        # The probe asks about a node of its own, which gets the same permissions.
        for node in (v2.dev / "nvidia0", v2.nodes / "195:0"):
            os.chown(node, *owner)
            node.chmod(mode)
            if entries:
                os.setxattr(node, "system.posix_acl_access", entries)
        if action == "userns":
            container.tell("userns")
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{container.process.pid}/{name}").write_text(f"0 {MAPPED} 65536")
        become(v2, container, credentials)
        if action == "drop":
            container.tell("drop")

        assert bool(container.allowed(["195:0"])) == opens
        findings = found(v2, container)
        assert list(findings) == ([] if opens else ["node-permissions"])
        would_a_group_do = case in ("root-without-capabilities", "user", "user-that-may-only-read")
        assert ("among its user's groups" in str(findings)) == would_a_group_do

    def test_a_pod_is_told_the_group_in_its_own_terms(self, v2):
        for name in ("nvidia0", "nvidiactl", "nvidia-uvm"):
            os.chown(v2.dev / name, 0, VIDEO)
            (v2.dev / name).chmod(0o660)
        pod = start(v2, make=v2.pod, ids=UUIDS[:1])
        become(v2, pod, "1000 1000")
        finding = found(v2, pod)["node-permissions"]
        assert "/dev/nvidia0 (0660 0:44)" in finding
        assert "Add 44 to the pod's securityContext.supplementalGroups" in finding

    def test_a_mig_capability_need_only_be_readable(self, v2):
        cap = f"nvidia-caps/nvidia-cap{files.INSTANCES[0]}"
        for name in ("nvidia1", "nvidiactl", "nvidia-uvm"):
            (v2.dev / name).chmod(0o666)
        granted = {*with_companions(1), f"511:{files.INSTANCES[0]}"}
        container = v2.container(**v2.by_hook(1, nodes=[cap]), granted=granted).tell("enter")
        become(v2, container, "1000 1000")
        assert cap in found(v2, container)["node-permissions"]
        (v2.dev / cap).chmod(0o444)
        assert found(v2, container) == {}

    def test_a_mount_with_nodev(self, v2):
        assert "nodev" in found(v2, start(v2).tell("nodev"))["node-permissions"]


def install(bench, folder, name, version, content=b""):
    """Puts a library and its link in the image."""
    path = bench.root / "image" / folder / f"{name}.so.{version}"
    files.write(path, content)
    path.with_name(f"{name}.so.1").unlink(missing_ok=True)
    path.with_name(f"{name}.so.1").symlink_to(f"/{folder}/{path.name}")
    return path


class TestLibraries:
    def test_the_first_on_the_loaders_path_counts(self, v2):
        install(v2, LIB, "libnvidia-ml", DRIVER)
        install(v2, "opt/conda/lib", "libnvidia-ml", OLDER)
        assert found(v2, start(v2)) == {}
        assert found(v2, start(v2, env=[f"LD_LIBRARY_PATH=/{LIB}:/opt/conda/lib"])) == {}
        assert found(v2, start(v2, env=["LD_LIBRARY_PATH=/opt/conda/absent/../lib"])) == {}
        message = found(v2, start(v2, env=["LD_LIBRARY_PATH=/none::/opt/conda/lib"]))["driver-mismatch"]
        assert f"/opt/conda/lib/libnvidia-ml.so.{OLDER}, but the loaded driver is {DRIVER}" in message
        assert "Reboot" not in message

    @pytest.mark.parametrize("layout", ["new", "compat"])
    def test_the_cache_that_ldconfig_writes_comes_before_the_default_folders(self, v2, nvml, layout):
        install(v2, LIB, "libnvidia-ml", DRIVER, nvml.read_bytes())
        files.write(v2.root / f"image/opt/old/libnvidia-ml.so.{OLDER}", nvml.read_bytes())
        files.write(v2.root / "image/etc/ld.so.conf", "/opt/old\n")
        container = start(v2)
        assert found(v2, container) == {}
        subprocess.run(["/sbin/ldconfig", "-c", layout, "-r", v2.root / "image"], check=True)
        assert f"/opt/old/libnvidia-ml.so.{OLDER}" in found(v2, container)["driver-mismatch"]

    def test_a_library_for_another_machine_is_passed_over(self, v2):
        install(v2, "lib32", "libcuda", OLDER, b"\x7fELF\x01".ljust(18, b"\0") + b"\x03\0")
        assert found(v2, start(v2, env=["LD_LIBRARY_PATH=/lib32"])) == {}

    def test_a_stub_counts_only_when_it_takes_the_drivers_place(self, v2):
        stubs = v2.root / "image/usr/local/cuda/lib64/stubs"
        files.write(stubs / "libcuda.so", "")
        files.write(stubs / "libnvidia-ml.so", "")
        install(v2, LIB, "libcuda", DRIVER)
        container = start(v2, env=["LD_LIBRARY_PATH=/usr/local/cuda/lib64/stubs"])
        assert found(v2, container) == {}
        (stubs / "libcuda.so.1").symlink_to("libcuda.so")
        assert "a stub" in found(v2, container)["driver-mismatch"]

    def test_forward_compatibility_is_a_fault_only_where_it_cannot_work(self, v2):
        install(v2, LIB, "libcuda", DRIVER)
        install(v2, "usr/local/cuda/compat", "libcuda", OLDER)
        assert found(v2, start(v2)) == {}
        container = start(v2, env=["LD_LIBRARY_PATH=/usr/local/cuda/compat"])
        assert OLDER in found(v2, container)["driver-mismatch"]
        install(v2, "usr/local/cuda/compat", "libcuda", NEWER)
        assert found(v2, container) == {}
        install(v2, LIB, "libcuda", NEWER)
        assert found(v2, start(v2)) == {}, "the toolkit mounts it beside the driver's"
        information = v2.proc / f"driver/nvidia/gpus/{files.BUSES[0]}/information"
        files.write(information, information.read_text().replace("Stand-in", "NVIDIA GeForce RTX 4090"))
        assert "GeForce" in found(v2, container)["driver-mismatch"]


class TestBadImages:
    def test_no_link_leads_out_of_the_root(self, v2):
        outside = v2.root / "outside" / f"libcuda.so.{OLDER}"
        files.write(outside, "")
        container = start(v2, env=["LD_LIBRARY_PATH=/a:/b:/c:/loop:/../outside"])
        (v2.root / "outside/libcuda.so.1").symlink_to(outside.name)
        targets = {"a": outside.parent, "b": "../outside", "c": f"/proc/{os.getpid()}/root{outside.parent}"}
        for name, target in (targets | {"loop": "loop"}).items():
            (v2.root / "image" / name).symlink_to(target)
        assert found(v2, container) == {}

    def test_no_fifo_or_device_is_opened(self, v2):
        image = v2.root / "image"
        for path in (image / "etc/ld.so.cache", image / LIB / "libcuda.so.1"):
            path.parent.mkdir(parents=True)
            os.mkfifo(path)
        files.make_node(image / LIB / "libnvidia-ml.so.1", "1:3")
        files.write(image / LIB / "libcuda.so", "")
        container = start(v2)
        with INotify() as watcher:
            for folder in (image / "etc", image / LIB):
                watcher.add_watch(folder, flags.OPEN)
            assert found(v2, container) == {}
            assert {event.name for event in watcher.read(0)} == {"libcuda.so"}

    def test_a_file_of_the_kernels_is_not_opened(self, v2):
        container = start(v2)
        (v2.root / "image/etc").mkdir()
        (v2.root / "image/etc/ld.so.cache").symlink_to(f"/proc/{container.process.pid}/mem")
        with INotify() as watcher:
            watcher.add_watch(f"/proc/{container.process.pid}/mem", flags.OPEN)
            assert (found(v2, container), watcher.read(0)) == ({}, [])

    def test_a_huge_or_damaged_cache_is_survived(self, v2):
        install(v2, LIB, "libcuda", OLDER)
        container, cache = start(v2), v2.root / "image/etc/ld.so.cache"
        for start_of_it in (b"glibc-ld.so.cache1.1\xff\xff\xff\xff", b"ld.so-1.7.0\0\xff\xff\xff\xff"):
            files.write(cache, start_of_it)
            os.truncate(cache, 1 << 36)
            assert list(found(v2, container)) == ["driver-mismatch"]

    def test_a_path_stays_text(self, v2):
        install(v2, "a\x1b[2J\n\udcff" + "/x" * 50 + "/" + "y" * 250, "libcuda", OLDER)
        install(v2, "b\x1b[2J\n\udcff", "libnvidia-ml", OLDER)
        for name, folder in (
            ("a", "a\x1b[2J\n\udcff" + "/x" * 50 + "/" + "y" * 250),
            ("b", "b\x1b[2J\n\udcff"),
        ):
            (v2.root / "image" / name).symlink_to(folder)
        container = start(v2, env=["LD_LIBRARY_PATH=/a:/b"])
        text = v2.cli("explain", container.id, COLUMNS="1000").stdout
        assert ("\x1b" in text, "b\\x1b[2J\\n" in text, "y" * 250 in text) == (False, True, False)

    def test_a_path_too_deep_is_reported_as_unread(self, v2):
        install(v2, "/".join("x" * 100), "libcuda", OLDER)
        assert "too deep" in found(v2, start(v2, env=["LD_LIBRARY_PATH=" + "/x" * 100]))["not-inspected"]

    def test_a_hung_file_system_hangs_nothing_and_hides_nothing_else(self, v2):
        v2.configure(source_timeout=2)
        options = v2.by_hook(0) | {
            "env": ["LD_LIBRARY_PATH=/hung"],
            "granted": {*with_companions(0), "10:229"},
        }
        files.make_node(v2.dev / "fuse", "10:229")
        options["mounted"].append((v2.dev / "fuse", "/dev/fuse", "plain"))
        hung = v2.container(**options).tell("hang").tell("enter")
        become(v2, hung, "1000 1000")
        other = in_spec(v2, {"nvidia1": "195:1", "nvidiactl": CONTROL})

        with subprocess.Popen(v2.command("doctor", "-o", "json"), stdout=subprocess.PIPE) as doctor:
            try:
                report = Report(json.loads(doctor.communicate(timeout=PATIENCE)[0]), doctor.returncode)
            finally:
                hung.stop()  # nothing else frees a process that waits for it

        assert (report.status, report.codes(other)) == (0, {"missing-uvm"})
        assert report.codes(hung) == {"not-inspected", "node-permissions"}
        assert report.messages(hung)["not-inspected"].endswith("the container's libraries: no answer in time")


def test_a_process_whose_main_thread_has_ended(v2):
    install(v2, LIB, "libcuda", OLDER)
    container = start(v2)
    assert container.ask("thread") == "done"
    assert list(found(v2, container)) == ["driver-mismatch"]


def test_once_and_the_daemon_read_nothing_of_the_image(v2):
    files.write(v2.root / "image/etc/ld.so.cache", "x")
    container = start(v2)
    with INotify() as watcher:
        watcher.add_watch(v2.root / "image/etc", flags.OPEN)
        v2.once()
        v2.daemon()
        assert watcher.read(0) == []
        found(v2, container)
        assert [event.name for event in watcher.read(0)] == ["ld.so.cache"]
