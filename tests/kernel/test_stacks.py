"""Each runtime's layout and each plugin's allocation, recreated on real cgroups."""

import json
import shutil
import uuid

import pytest

from tests.support.waiting import wait_until
from tests.workbench import files, shapes
from tests.workbench.cgroup import BASE, NVIDIA
from tests.workbench.files import UUIDS, cap_minor, with_companions

pytestmark = pytest.mark.kernel

UID = "9a15d2b5-c152-46b9-96e0-d57032629e1f"
SLICE = f"kubepods-burstable-pod{UID.replace('-', '_')}.slice"
SLICES = f"/kubepods.slice/kubepods-burstable.slice/{SLICE}"
KIND = f"/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{UID.replace('-', '_')}.slice"
TASK = "io.containerd.runtime.v2.task/k8s.io/{id}"
CRI = files.cri_annotations(UID)
KUBELET_LABELS = {
    "io.kubernetes.pod.uid": UID,
    "io.kubernetes.pod.name": "trainer",
    "io.kubernetes.pod.namespace": "ml",
    "io.kubernetes.container.name": "main",
}
CRIO = KUBELET_LABELS | {
    "io.kubernetes.cri-o.ContainerType": "container",
    "io.kubernetes.cri-o.Labels": json.dumps(KUBELET_LABELS),
}
STORAGE = "run/containers/storage/overlay-containers/{id}/userdata"
FLAT, SCOPE = f"/kubepods/pod{UID}/{{id}}", f"{SLICES}/cri-containerd-{{id}}.scope"
NAMED = f"{SLICE}:cri-containerd:{{id}}"

# The cgroup, the spec's cgroupsPath, the bundle and the annotations.
LAYOUTS = {
    "containerd": (SCOPE, NAMED, f"run/containerd/{TASK}", CRI),
    "containerd-1.5": (FLAT, FLAT, f"run/containerd/{TASK}", files.cri_annotations("")),
    "mixed-drivers": (f"/system.slice/containerd.service/{NAMED}", NAMED, f"run/containerd/{TASK}", CRI),
    "k3s-rke2": (SCOPE, NAMED, f"run/k3s/containerd/{TASK}", CRI),
    "k0s": (FLAT, FLAT, f"run/k0s/containerd/{TASK}", CRI),
    "microk8s": (FLAT, FLAT, f"var/snap/microk8s/common/run/containerd/{TASK}", CRI),
    "kind": (
        f"{KIND}/cri-containerd-{{id}}.scope",
        f"{KIND.rpartition('/')[2]}:cri-containerd:{{id}}",
        f"run/containerd/{TASK}",
        CRI,
    ),
    "cri-o": (f"{SLICES}/crio-{{id}}.scope", f"{SLICE}:crio:{{id}}", STORAGE, CRIO),
    "cri-o-cgroupfs": (f"/kubepods/pod{UID}/crio-{{id}}", f"/kubepods/pod{UID}/crio-{{id}}", STORAGE, CRIO),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pod_is_repaired_in_each_layout(bench, layout):
    name, cgroup, bundle, annotations = LAYOUTS[layout]
    bench.allocate(files.entry(UID, [UUIDS[3]]))
    pod = bench.container(name, bundle, cgroup=cgroup, annotations=annotations, **bench.by_hook(3))
    marks = {key: "sandbox" for key in annotations if key.lower().endswith("type")}
    sandbox = bench.container(name, bundle, cgroup=cgroup, annotations=annotations | marks)
    conmon = bench.cgroup(f"{pod.name.rpartition('/')[0]}/crio-conmon-{pod.id}.scope").wipe().start()
    assert pod.allowed() == set()
    report = bench.once()
    assert [(c["id"], c["namespace"], c["pod"]) for c in report["containers"]] == [(pod.id, "ml", "trainer")]
    assert (pod.allowed(), sandbox.allowed(), conmon.allowed()) == (with_companions(3), set(), set())


def test_a_pod_as_cri_o_leaves_it(bench):
    """CRI-O 1.34 moves a hook from hooks.d to createRuntime, and keeps a second copy of each bundle."""
    name, cgroup, bundle, _ = LAYOUTS["cri-o"]
    bench.allocate(files.entry(UID, [UUIDS[3]]))
    given = bench.by_hook(2, 3, variable="all") | {"hook_stage": "createRuntime"}
    pod = bench.container(name, bundle, cgroup=cgroup, annotations=CRIO, **given)
    # A pod without a pause container still has a sandbox: an empty cgroup that is not the one in its spec.
    marks = {"io.kubernetes.cri-o.ContainerType": "sandbox", "io.kubernetes.cri-o.Spoofed": "true"}
    sandbox = bench.container(name.removesuffix(".scope"), bundle, cgroup=cgroup, annotations=CRIO | marks)
    sandbox.stop()
    shutil.copytree(bench.root / "run/containers", bench.root / "var/lib/containers")

    report = bench.once()
    assert [(c["id"], c["runtime"], c["state"]) for c in report["containers"]] == [
        (pod.id, "cri-o", "repaired")
    ]
    assert (report.status, report.messages(sandbox), pod.allowed()) == (0, {}, with_companions(3))


def test_a_pod_cannot_pose_as_another(bench):
    victim = bench.pod([UUIDS[0]])
    poser = bench.pod(annotations=files.cri_annotations(victim.uid))
    # CRI-O copies a pod's own annotations into the spec.
    bench.allocate(files.entry(UID, [UUIDS[1]]))
    labels = {
        "io.kubernetes.cri-o.Labels": json.dumps(KUBELET_LABELS | {"io.kubernetes.container.name": "sidecar"})
    }
    name, cgroup, bundle, _ = LAYOUTS["cri-o"]
    sidecar = bench.container(name, bundle, cgroup=cgroup, annotations=CRIO | CRI | labels)
    assert "pod-mismatch" in bench.once().codes
    assert (victim.allowed(), poser.allowed(), sidecar.allowed()) == (with_companions(0), set(), set())


def test_init_containers_restarts_and_static_pods(bench):
    uid = uuid.uuid4().hex
    bench.allocate(files.entry(uid, [UUIDS[1]], container="init"), files.entry(uid, [UUIDS[1]]))
    bench.daemon()
    for name in ("init", "main", "main"):
        annotations = files.cri_annotations(uid, container=name)
        given = bench.by_hook(0, 1, variable="all")  # so that only its allocation gives the right answer
        container = bench.container(f"/kubepods/pod{uid}/{{id}}", annotations=annotations, **given)
        wait_until(lambda c=container: c.allowed() == with_companions(1), "the repair")
        container.remove()


def test_a_kubelet_that_lost_its_checkpoint_books_another_gpu_for_a_running_pod(bench):
    """Kubelet 1.34 does so at the pod's next resize. The container is never handed that GPU."""
    pod = bench.pod([UUIDS[1]])
    bench.once()
    bench.entries.clear()
    bench.allocate()
    pod.wipe()
    assert (bench.once().state(pod), pod.allowed()) == ("repaired", with_companions(1))

    bench.allocate(files.entry(pod.uid, [UUIDS[0]]))
    report = bench.once()
    assert (report.status, report.state(pod), report.codes(pod)) == (0, "ok", {"allocation-changed"})
    assert pod.allowed() == with_companions(1)
    pod.wipe()
    assert (bench.once().state(pod), pod.allowed()) == ("repaired", with_companions(1))


def test_crun_with_a_denial_on_its_scope_too(bench):
    scope = bench.container(
        "/machine.slice/libpod-{id}.scope",
        "var/lib/containers/storage/overlay-containers/{id}/userdata",
        cgroup="machine.slice:libpod:{id}",
        env=[f"NVIDIA_VISIBLE_DEVICES={UUIDS[2]}"],
        hook=True,
    )
    scope.stop()
    files.write(
        scope.bundle.parent.parent / "containers.json", json.dumps([{"id": scope.id, "names": ["llama"]}])
    )
    child = scope.child("container").wipe(name="").start(bench.hook_mounts(2))
    assert bench.once().of(scope)["name"] == "llama"
    assert child.allowed() == with_companions(2)


def test_a_podman_pod_is_no_container(bench):
    container = bench.gpu_container(0, name=f"/libpod_parent/{'a' * 64}/libpod-{{id}}")
    report = bench.once()
    assert (report.status, len(report["containers"]), container.allowed()) == (0, 1, with_companions(0))


def test_the_operators_own_pods_and_driver_root(bench):
    dev = bench.root / "run/nvidia/driver/dev"
    dev.parent.mkdir(parents=True)
    bench.dev.rename(dev)
    bench.allocate()
    hook = "/usr/local/nvidia/toolkit/nvidia-container-runtime-hook"
    toolkit = bench.root / "usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml"
    exporter = {
        "env": ["NVIDIA_VISIBLE_DEVICES=all"],
        "hook": hook,
        "mounted": bench.hook_mounts(0, 1, 2, 3, dev=dev),
    }
    files.write(toolkit, "[nvidia-container-cli]\nno-cgroups = true\n")
    closed = bench.pod(**exporter)
    assert "no-cgroups" in bench.once().messages(closed)

    files.write(toolkit, "")
    opened = bench.pod(**exporter)
    paths = [f"/run/nvidia/driver/dev/{name}" for name in ("nvidia1", "nvidiactl")]
    devices = {"/dev/nvidia1": "195:1", "/dev/nvidiactl": files.CONTROL}
    workload = bench.pod([UUIDS[1]], files.response(UUIDS[1], devices=paths), devices=devices)
    bench.once()
    assert (closed.allowed(), opened.allowed()) == (set(), with_companions(0, 1, 2, 3))
    assert workload.allowed() == {"195:1", files.CONTROL}


class TestNvml:
    """These pods ask for every GPU and instance, so only NVML can say which of them is their own."""

    MIG = "MIG-22222222-aaaa-5000-8000-000000000002"
    CAPS = tuple(f"511:{cap_minor(1, *place)}" for place in ((7,), (7, 1), (7, 0), (2,), (2, 0)))

    @staticmethod
    def greedy(bench, device_id):
        caps = [f"nvidia-caps/nvidia-cap{minor}" for minor in files.INSTANCES]
        return bench.pod([device_id], **bench.by_hook(0, 1, 2, 3, variable="all", nodes=caps))

    @pytest.mark.parametrize("device_id", [MIG, "0:1"])
    def test_a_mig_device_gets_exactly_its_two_capabilities(self, bench, nvml, device_id):
        bench.configure(paths={"nvml_library": nvml})
        bench.daemon()
        pod = self.greedy(bench, device_id)
        wanted = {*with_companions(1), *self.CAPS[:2]}
        wait_until(lambda: pod.allowed([*NVIDIA, *self.CAPS, "511:1", "511:2"]) == wanted, "the repair")

    def test_its_answer_outlives_it_and_an_unrelated_module(self, v2, nvml):
        link = v2.root / "no-nvml.so"
        link.symlink_to(nvml)
        pod = self.greedy(v2, self.MIG)
        v2.daemon()
        link.unlink()
        files.load_driver(v2.proc, files.MAJORS | {"fuse": 300})
        pod.wipe()
        wait_until(lambda: pod.allowed() == with_companions(1), "the repair")

    def test_it_settles_indices_and_uuids_that_procfs_cannot(self, v2, nvml):
        v2.configure(paths={"nvml_library": nvml})
        files.load_driver(v2.proc, uuids=[*UUIDS[:2], "GPU-????????-????", UUIDS[3]])
        by_index, by_uuid = self.greedy(v2, "1"), self.greedy(v2, UUIDS[2])
        v2.once()
        assert (by_index.allowed(), by_uuid.allowed()) == (with_companions(3), with_companions(2))

    @pytest.mark.parametrize("fault", ["hang", "crash", "mismatch", "missing"])
    def test_a_fault_costs_only_what_needs_it(self, v2, nvml, fault, monkeypatch):
        monkeypatch.setenv("STANDIN_NVML", fault)
        v2.configure(source_timeout=2, paths={} if fault == "missing" else {"nvml_library": nvml})
        mig, whole = self.greedy(v2, self.MIG), v2.pod([UUIDS[0]])
        report = v2.once()
        assert (report.status, report.state(mig), report["sources"]["nvml"]) == (2, "unknown", False)
        assert (mig.allowed(), whole.allowed()) == (set(), with_companions(0))

    def test_an_unprivileged_pod_repairs_mig_without_it_and_says_what_is_lost(self, v2, monkeypatch):
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setattr("reconciler.sources.nvml.CONTROL_NODE", str(v2.root / "not-in-the-pod"))
        own = {*with_companions(1), *self.CAPS[:2]}
        caps = [f"nvidia-caps/nvidia-cap{number.partition(':')[2]}" for number in self.CAPS[:2]]
        plain = v2.pod([self.MIG], **v2.by_hook(1, variable=self.MIG, nodes=caps), granted=own).wipe()
        report = v2.once()
        assert (report.status, plain.allowed([*NVIDIA, *self.CAPS])) == (0, own)
        assert "nvml" not in report["sources"]
        [finding] = (each for each in report["findings"] if each["code"] == "no-nvml")
        assert "was given more than the kubelet allocated" in finding["message"]

        greedy = self.greedy(v2, self.MIG)
        assert (v2.once().state(greedy), greedy.allowed()) == ("unknown", set())


@pytest.mark.parametrize("listed", [{"index": ["1"]}, {"index": [1]}, {"uuid": [UUIDS[0].upper()]}])
def test_an_isolated_gpu_is_shown_and_repaired_unless_configured(v2, listed):
    files.write(v2.root / "etc/nvidia-device-plugin/unhealthyDevices.json", json.dumps(listed))
    isolated, healthy = v2.pod([UUIDS[0]]), v2.pod([UUIDS[1]])
    v2.configure(repair_isolated=False)
    assert v2.once().state(isolated) == "ignored"
    assert (isolated.allowed(), healthy.allowed()) == (set(), with_companions(1))
    v2.configure()
    report = v2.once()
    assert [device["number"] for device in report.of(isolated)["devices"] if device["isolated"]] == ["195:0"]
    assert isolated.allowed() == with_companions(0)


def test_a_uuid_lost_in_a_migration_is_unknown(bench):
    pod = bench.pod(["GPU-ffffffff-0000-4000-8000-000000000000"])
    report = bench.once()
    assert (report.status, report.state(pod), pod.allowed()) == (2, "unknown", set())
    assert "unresolved-id" in report.codes


class TestDriverChanges:
    MOVED = files.MAJORS | {"nvidia-uvm": 507, "other": 508}
    BOTH = (*NVIDIA, "507:0", "507:1")

    def test_the_daemon_may_start_before_the_driver(self, bench):
        files.unload_driver(bench.proc)
        bench.configure(sweep_interval=0.2)
        pod = bench.pod([UUIDS[0]])
        bench.daemon()
        assert pod.allowed() == set()
        files.load_driver(bench.proc)
        wait_until(lambda: pod.allowed() == with_companions(0), "the repair")

    def test_a_moved_major_is_withdrawn_by_a_later_process(self, bench):
        container = bench.gpu_container(0).wipe([*BASE, *shapes.allow("508:9")])
        bench.once()
        files.load_driver(bench.proc, self.MOVED)
        assert {"stale-host-node", "stale-container-node"} <= bench.once().codes
        assert container.allowed([*self.BOTH, "508:9"]) == {"508:9", *with_companions(0, uvm=507)}

    def test_an_unloaded_driver_leaves_none_of_our_dynamic_grants(self, bench):
        container = bench.gpu_container(0)
        bench.once()
        files.unload_driver(bench.proc)
        bench.once()
        assert container.allowed() == {"195:0", files.CONTROL}

    def test_the_old_major_is_not_granted_even_before_the_sweep(self, bench):
        container = bench.gpu_container(0)
        daemon = bench.daemon()
        files.load_driver(bench.proc, self.MOVED)
        container.wipe()
        wait_until(lambda: container.allowed(self.BOTH) == with_companions(0, uvm=507), "the repair")
        wait_until(lambda: "result=failed" in daemon.log, "the log line")
        assert "508:0" not in daemon.log.partition("result=repaired")[2].partition("result=failed")[0]


class TestConfiguredCgroups:
    MESOS = '[[cgroups]]\nmatch = "/mesos/*"'

    def test_a_mesos_task_with_a_hard_coded_uvm_major(self, bench):
        bench.configure(self.MESOS)
        files.make_node(bench.dev / "nvidia-uvm", "250:0")
        task = (
            bench.cgroup("/mesos/8d3c").wipe([*BASE, *shapes.allow("195:2", files.CONTROL, "250:0")]).start()
        )
        without_gpu = bench.cgroup("/mesos/51f0").wipe().start()
        assert task.allowed() == {"195:2", files.CONTROL}
        assert "stale-host-node" in bench.once().codes
        assert (task.allowed(), without_gpu.allowed()) == (with_companions(2), set())

    def test_what_it_held_outlives_the_daemon_and_follows_its_owner(self, bench):
        bench.configure(self.MESOS)
        daemon = bench.daemon()
        task = bench.cgroup("/mesos/8d3c").wipe(shapes.allow("195:2")).start()
        wait_until(lambda: task.allowed() == with_companions(2), "the repair")
        daemon.kill()
        task.wipe()
        bench.daemon()
        wait_until(lambda: task.allowed() == with_companions(2), "the repair")
        task.wipe(shapes.allow("195:3"))
        wait_until(lambda: task.allowed() == with_companions(3), "the owner's new choice")

    def test_being_open_to_all_is_not_holding_all(self, bench):
        bench.configure(self.MESOS)
        task = bench.cgroup("/mesos/8d3c").start()
        assert bench.once().of(task) is None
        task.wipe()
        bench.once()
        assert task.allowed() == set()

    def test_a_slurm_deny_list_is_never_undone(self, bench):
        bench.configure('[[cgroups]]\nmatch = "/slurm/uid_*/job_*"')
        job = bench.cgroup("/slurm/uid_7/job_1").start()
        for minor in (1, 2, 3):
            if job.version == 1:
                job.write("devices.deny", f"c 195:{minor} rwm")
            else:
                job.attach(shapes.lxc([shapes.Rule("c", 195, minor, allow=False)], default=True))
            report = bench.once()
        assert set(report.of(job)["expected"]) == with_companions(0)
        assert job.allowed() == {*with_companions(0), "195:254"}

    def test_listed_gpus_go_to_the_match_alone(self, bench):
        bench.configure(f'[[cgroups]]\nmatch = "/lxc.payload.*"\ngpus = ["{UUIDS[1]}", "nvidia3"]')
        listed, other = (bench.cgroup(name).wipe().start() for name in ("/lxc.payload.a", "/x/lxc.payload.b"))
        bench.once()
        assert (listed.allowed(), other.allowed()) == (with_companions(1, 3), set())

    def test_a_slice_or_a_parent_of_containers_is_never_written(self, bench):
        bench.configure('[[cgroups]]\nmatch = "/*"\ngpus = ["all"]')
        shared = [bench.cgroup(name).wipe().start() for name in ("/system.slice", "/k8s.io")]
        bench.container(wipe=False)
        report = bench.once()
        assert [(report.state(cgroup), cgroup.allowed()) for cgroup in shared] == [("failed", set())] * 2


def test_a_quadlet_container_is_podmans_and_can_be_excluded_by_name(v2):
    bundle = "var/lib/containers/storage/overlay-containers/{id}/userdata"
    container = v2.gpu_container(0, name="/system.slice/llama.service/libpod-payload-{id}", bundle=bundle)
    names = json.dumps([{"id": container.id, "names": ["llama"]}])
    files.write(container.bundle.parent.parent / "volatile-containers.json", names)
    v2.configure(exclude=["llama"])
    entry = v2.once().of(container)
    assert (entry["runtime"], entry["name"], entry["state"]) == ("podman", "llama", "ignored")
    assert container.allowed() == set()
