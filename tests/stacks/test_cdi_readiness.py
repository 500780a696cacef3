"""`doctor` and the gauge say whether a node can move to CDI. The real engines say whether they are right."""

import pytest

from tests.e2e.steps import LONG, reload, start_daemon
from tests.rig import GPUS, Pod, devices_of
from tests.rig.engines import IMAGE, Docker
from tests.support.engines import COMPANIONS, cdi_spec
from tests.support.report import Report

pytestmark = pytest.mark.kernel

BY_CDI = "--device=nvidia.com/gpu=1"
CRI = 'version = 2\n[plugins."io.containerd.grpc.v1.cri"]\n'


def answer(rig, daemon):
    """Whether it is ready, and each blocker's hint by code. The gauges must come to say the same."""
    cdi = Report.printed_by(rig.reconciler("doctor", "--output=json"))["cdi"]
    hints = {finding["code"]: finding["hint"] for finding in cdi["blockers"]}

    def agrees():
        codes = {s.labels["code"] for s in daemon.samples() if s.name == "gpu_cgroup_cdi_blockers"}
        return (daemon.metric("cdi_ready"), codes) == (cdi["ready"], set(hints))

    daemon.wait_until(agrees, f"the gauges to say {cdi}")
    assert cdi["unknown_because"] or cdi["ready"] is not None
    return cdi["ready"], hints


def make_links(rig):
    rig.sh("mkdir /dev/char; cd /dev/char; for n in ../nvidia*; do ln -sf $n $(stat -c %Hr:%Lr $n); done")


def starts_by_cdi(rig):
    return rig.execute("docker", "run", "--rm", "--network=host", BY_CDI, IMAGE, "true").returncode == 0


def test_an_old_docker_is_told_the_version_that_the_manual_gives(rig):
    rig.docker.run("--gpus=device=0")
    ready, hints = answer(rig, start_daemon(rig, sweep_interval=1))

    assert (ready, set(hints)) == (False, {"cdi-unsupported", "no-char-links", "no-cdi-spec"})
    assert hints["cdi-unsupported"] == "Upgrade Docker to 25.0 or later."
    assert "upgrade Docker to 25.0 or later" in " ".join(rig.reconciler("doctor").stdout.split())
    rig.toolkit.generate_cdi_spec()
    assert not starts_by_cdi(rig)


def test_docker_26_is_ready_once_each_blocker_is_gone(boot):
    rig = boot(debian=13)
    rig.docker.run("--gpus=device=0")
    daemon = start_daemon(rig, sweep_interval=1)
    assert set(answer(rig, daemon)[1]) == {"cdi-disabled", "no-cdi-spec"}

    rig.toolkit.generate_cdi_spec()
    assert (set(answer(rig, daemon)[1]), starts_by_cdi(rig)) == ({"cdi-disabled"}, False)

    rig.docker.process.stop()
    assert answer(rig, daemon) == (None, {})
    rig.docker = Docker(rig, rig.containerd, {"features": {"cdi": True}})
    assert answer(rig, daemon) == (True, {})
    daemon.stop()
    container = rig.docker.run(BY_CDI)
    reload(rig)
    rig.run("systemd-run", "--wait", "true")
    assert container.allowed() >= devices_of(GPUS[1])

    daemon = start_daemon(rig, sweep_interval=1)
    rig.write(
        "/etc/cdi/old.yaml", "kind: nvidia.com/gpu\ncontainerEdits: {mounts: [{hostPath: /usr/lib/gone.so}]}"
    )
    assert set(answer(rig, daemon)[1]) == {"stale-cdi-spec"}


def test_a_spec_that_docker_cannot_use_is_not_ready(boot):
    rig = boot(debian=13)
    rig.docker = Docker(rig, rig.containerd, {"features": {"cdi": True}, "cdi-spec-dirs": ["/srv/cdi"]})
    spec = cdi_spec({"1": [f"/dev/nvidia{GPUS[1].minor}"]}, COMPANIONS)

    def after_writing(path, text):
        rig.write(path, text)
        cdi = Report.printed_by(rig.reconciler("doctor", "--output=json"))["cdi"]
        assert starts_by_cdi(rig) == bool(cdi["ready"])
        return cdi["ready"], [finding["hint"] for finding in cdi["blockers"]]

    generate = "Run `nvidia-ctk cdi generate --output=/srv/cdi/nvidia.yaml`."
    assert after_writing("/etc/cdi/nvidia.json", spec) == (False, [generate])
    assert after_writing("/srv/cdi/nvidia.json", spec.replace("0.5.0", "1.0.0")) == (None, [])
    assert after_writing("/srv/cdi/nvidia.json", spec) == (True, [])
    assert after_writing("/srv/cdi/nvidia.yaml", spec) == (False, ["Delete the older spec."])


def restart_containerd(rig, config):
    rig.containerd.process.stop()
    rig.write("/etc/containerd/config.toml", config)
    rig.containerd.start()


@pytest.mark.parametrize(
    ("debian", "by_default", "once_on"),
    [(13, {"cdi-disabled"}, True)]
    + LONG * [(12, {"cdi-unsupported", "no-char-links"}, False), ("sid", set(), True)],
)
def test_a_kubernetes_node_is_judged_by_what_its_containerd_says(boot, debian, by_default, once_on):
    rig = boot(debian=debian)
    pod = Pod("train", (GPUS[0],))
    rig.kubelet.allocate(pod)
    rig.kubelet.run_cri(pod)
    daemon = start_daemon(rig, sweep_interval=1)
    assert answer(rig, daemon)[0] is (None if once_on else False), "its CRI plugin is off"

    restart_containerd(rig, CRI)
    assert set(answer(rig, daemon)[1]) == by_default
    restart_containerd(rig, CRI + "enable_cdi = true\n")
    assert answer(rig, daemon)[0] is once_on


def test_an_idle_podman_node_is_judged_and_a_node_without_a_driver_cannot_tell(rig):
    daemon = start_daemon(rig, sweep_interval=1)
    assert set(answer(rig, daemon)[1]) == {"no-cdi-spec", "no-char-links"}
    rig.toolkit.generate_cdi_spec()
    make_links(rig)
    assert answer(rig, daemon) == (True, {})
    rig.unload_driver()
    assert answer(rig, daemon) == (None, {})


@pytest.mark.parametrize("runc", ["/not/in/the/pod/runc", "/bin/false"])
def test_a_runc_that_cannot_be_asked_is_not_taken_for_one_that_needs_no_links(rig, runc):
    rig.toolkit.generate_cdi_spec()
    container = rig.podman.run("--runtime=runc", BY_CDI)
    reload(rig)
    container.wait_for_access(set())
    rig.reconciler.configure(f'[paths]\nrunc = "{runc}"\n', dry_run=True, sweep_interval=1)
    daemon = rig.reconciler.start()
    assert answer(rig, daemon) == (None, {})

    make_links(rig)
    assert answer(rig, daemon) == (True, {})
    container = rig.podman.run("--runtime=runc", BY_CDI)
    reload(rig)
    assert container.allowed() >= devices_of(GPUS[1])
