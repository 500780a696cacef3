"""What an operator sees: the outputs of `once`, `explain` and `doctor`."""

import contextlib
import json
import os
import pty
import re
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.patches import kernels
from tests.support.crashes import assert_no_crash
from tests.workbench import files
from tests.workbench.files import UUIDS, with_companions

pytestmark = pytest.mark.kernel

HOSTILE = 'a\n2026 info forged\x1b[31m[bold]x[/bold] "q"\\ \u202e{job="y"} caf\xe9'


def on_a_terminal(bench, *arguments, **env):
    leader, follower = pty.openpty()
    env = {"PATH": os.environ["PATH"], "TERM": "xterm", "COLUMNS": "80"} | env
    with subprocess.Popen(bench.command(*arguments), stdout=follower, stderr=follower, env=env):
        os.close(follower)
        output = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(leader, 65536):
                output += chunk
    os.close(leader)
    assert_no_crash(output.decode())
    return output.decode()


def test_explain_finds_a_container_every_way_and_names_what_denies(bench):
    pod = bench.pod([UUIDS[2]])
    bench.gpu_container(1)
    for target in ("main", pod.id[:8], str(pod.process.pid), "ml/trainer", f"containerd://{pod.id}"):
        [found] = bench.explain(target).containers
        assert found["id"] == pod.id
    result = bench.cli("explain", "ml/trainer")
    assert result.returncode == 1
    assert re.search(r"/dev/nvidia2 +195:2 +denied +allocated by the kubelet", result.stdout)
    assert (
        "devices.list of" if pod.version == 1 else f"program {pod.programs()[0]} (systemd's)"
    ) in result.stdout
    assert "reconciler once" in result.stdout
    assert pod.allowed() == set()


def test_explain_refuses_an_unclear_target(v2):
    for digit in "12":
        v2.container(id="abc" + digit * 61)
    for target, message in (("abc", "matches 2 containers"), ("nothing", "no running container matches")):
        result = v2.cli("explain", target)
        assert (result.returncode, message in result.stderr) == (2, True)
    assert "the container has no GPU to lose" in v2.cli("explain", "abc1").stdout


def test_tables_fit_80_columns_and_honour_no_color(v2):
    v2.pod([UUIDS[0]], pod_name="a-deployment-with-a-long-name-7d9f8b6c5d-x2x9z")
    for arguments in (["once", "--dry-run"], ["explain", "main"], ["doctor"]):
        assert "\x1b[" in on_a_terminal(v2, *arguments)
        plain = on_a_terminal(v2, *arguments, NO_COLOR="1")
        assert "\x1b" not in plain
        assert max(map(len, plain.splitlines())) <= 80
    assert re.search(
        r"^ml/a-deployment\S+x2x9z/main +drifted +nvidia0 ", v2.cli("once", "--dry-run").stdout, re.M
    )


def test_text_from_containers_stays_text(v2):
    pod = v2.pod([UUIDS[0]], pod_name=HOSTILE)
    v2.container(env=[f"NVIDIA_VISIBLE_DEVICES={HOSTILE}"], hook=True, mounted=v2.hook_mounts(1))
    v2.configure('[[cgroups]]\nmatch = "/job*"\ngpus = ["nvidia3"]')
    v2.cgroup("/job\udcff\x1b[2J").wipe().start()
    outputs = {
        kind: v2.cli("once", "--dry-run", "-o", kind).stdout
        for kind in ("table", "json", "prometheus", "npd")
    }
    outputs |= {"explain": v2.cli("explain", pod.id).stdout, "doctor": v2.cli("doctor").stdout}
    outputs["ascii"] = v2.cli("once", "--dry-run", PYTHONIOENCODING="ascii").stdout
    assert "caf\\xe9" in outputs["ascii"]
    daemon = v2.daemon()
    outputs |= {"metrics": daemon.get("/metrics"), "log": daemon.log}

    assert HOSTILE in [container["pod"] for container in json.loads(outputs.pop("json"))["containers"]]
    for kind, text in outputs.items():
        assert not re.search("\x1b|\u202e|^2026 info forged", text, re.M), kind
    assert "[bold]x[/bold]" in outputs["table"]
    assert len(outputs["npd"].splitlines()) == 1
    assert len(outputs["npd"].encode()) <= 81
    for kind in ("prometheus", "metrics"):
        samples = [
            sample for family in text_string_to_metric_families(outputs[kind]) for sample in family.samples
        ]
        assert not any("job" in sample.labels for sample in samples)
        assert sum(sample.name == "gpu_cgroup_container_missing_devices" for sample in samples) == 3


def test_json_logs_are_one_object_a_line(v2):
    v2.configure(log_format="json")
    v2.pod([UUIDS[0]], pod_name=HOSTILE)
    [line] = [
        line for line in map(json.loads, v2.daemon().log.splitlines()) if line.get("result") == "repaired"
    ]
    assert (line["container"], line["pod"]) == ("main", f"ml/{HOSTILE}")
    assert "195:0" in line["devices"]
    assert line["evidence"].startswith("checkpoint")


def test_a_tenant_cannot_inflate_the_metrics(v2):
    v2.configure(sweep_interval=0.2)
    pod = v2.pod([UUIDS[0]], pod_name="x" * 100_000)
    daemon = v2.daemon()

    def series():
        swept = daemon.metric("last_sweep_timestamp_seconds")
        for _ in range(2):
            while daemon.metric("last_sweep_timestamp_seconds") == swept:
                pass
            swept = daemon.metric("last_sweep_timestamp_seconds")
        return {line.rpartition(" ")[0] for line in daemon.get("/metrics").splitlines() if line[0] != "#"}

    before = series()
    for number in range(300):
        pod.child(f"docker-{number:064x}.scope")
    pod.child("f" * 64).start()
    assert series() == before
    assert max(map(len, before)) < 400
    for cgroup in reversed(v2.cgroups):
        cgroup.remove()
    assert not [name for name in series() if "pod=" in name]


def test_npd_gives_one_line_and_its_exit_status(v2):
    pod = v2.pod([UUIDS[0]])

    def npd(*more):
        result = v2.cli("once", "--output", "npd", *more)
        return result.returncode, result.stdout

    assert npd("--dry-run") == (1, "1 container(s) lost GPU access: ml/trainer/main\n")
    assert npd() == (0, "GPU access is intact in 1 container(s)\n")
    assert pod.allowed() == with_companions(0)
    v2.pod([UUIDS[1]], pod_name="new")
    files.write(v2.checkpoint, "")
    assert npd() == (2, "1 container(s) in an unknown state: ml/new/main\n")


def cdi(bench, text):
    files.write(bench.root / "etc/cdi/nvidia.yaml", "kind: nvidia.com/gpu\n" + text)


def old_library(bench):
    files.write(bench.root / "libnvidia-ml.so.535.104.05", "")
    (bench.root / "no-nvml.so").symlink_to("libnvidia-ml.so.535.104.05")


def set_no_cgroups(bench):
    files.write(
        bench.root / "etc/nvidia-container-runtime/config.toml", "[nvidia-container-cli]\nno-cgroups = true"
    )


LOOKALIKES = [
    ("no-cgroups", set_no_cgroups, "no-cgroups = false"),
    ("stale-host-node", lambda b: files.make_node(b.dev / "nvidia-uvm", "250:0"), "nvidia-modprobe -u -c 0"),
    ("missing-uvm", lambda b: (b.dev / "nvidia-uvm").unlink(), "nvidia-modprobe -u -c 0"),
    ("missing-uvm", lambda b: files.load_driver(b.proc, {}), "nvidia-modprobe -u -c 0"),
    ("stale-cdi-spec", lambda b: cdi(b, "devices: [{name: GPU-ffff}]"), "nvidia-ctk cdi generate"),
    ("stale-cdi-spec", lambda b: cdi(b, "x: /lib/libcuda.so.535.104.05"), "nvidia-ctk cdi generate"),
    (
        "stale-cdi-spec",
        lambda b: cdi(b, "containerEdits: {deviceNodes: [{path: /dev/nvidia-uvm, major: 510}]}"),
        "/etc/cdi/nvidia.yaml",
    ),
    ("driver-mismatch", old_library, "reload the nvidia modules"),
    ("no-driver", lambda b: files.unload_driver(b.proc), "modprobe nvidia"),
    ("hook-never-ran", lambda b: b.container(env=["NVIDIA_VISIBLE_DEVICES=all"]), "--gpus"),
    ("hook-never-ran", lambda b: b.container(env=["NVIDIA_VISIBLE_DEVICES=all"], hook=True), "--gpus"),
    ("selinux", lambda b: files.write(b.root / "sys/fs/selinux/enforce", "1"), "setsebool"),
    ("hardened-bpf", lambda b: files.write(b.proc / "sys/net/core/bpf_jit_harden", "2\n"), "bpf_jit_harden"),
]


def diagnose(bench, **options):
    report = json.loads(bench.cli("doctor", "--output", "json", **options).stdout)
    absent = ("no-kubelet", "no-docker")
    return report["node"], {f["code"]: f["hint"] for f in report["findings"] if f["code"] not in absent}


@pytest.mark.parametrize(("code", "arrange", "cure"), LOOKALIKES, ids=[case[0] for case in LOOKALIKES])
def test_doctor_tells_each_lookalike_and_its_cure(v2, code, arrange, cure):
    arrange(v2)
    _, hints = diagnose(v2)
    assert list(hints) == [code]
    assert cure in hints[code]


def test_doctor_on_a_sound_node_and_on_this_fault(bench):
    cdi(bench, f"devices: [{{name: {UUIDS[0]}, containerEdits: {{deviceNodes: [{{path: /dev/nvidia0}}]}}}}]")
    node, hints = diagnose(bench)
    assert (hints, node["repair"], node["nvidia_driver"]) == ({}, "can work", "550.54.15, 4 GPUs")
    assert (node["cgroup_mode"], node["kernel"]) == (f"v{min(bench.tops)}", os.uname().release)
    container = bench.gpu_container(0)
    assert list(diagnose(bench)[1]) == ["drift"]
    assert container.allowed() == set()
    assert "restart-application" in bench.once().codes


def test_doctor_asks_nvml_and_the_kernel_themselves(v2, nvml):
    v2.configure(paths={"nvml_library": nvml})
    node, hints = diagnose(v2, patch=kernels.hidden_programs(), STANDIN_NVML="mismatch")
    assert set(hints) == {"driver-mismatch", "hardened-bpf"}
    assert node["repair"].startswith("cannot work")
