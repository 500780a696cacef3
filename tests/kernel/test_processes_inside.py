"""Each user in a container is judged, and each value of CUDA_VISIBLE_DEVICES."""

import os
import subprocess

import pytest

from reconciler.doctor.processes import MAX_PROCESSES
from tests.workbench import files
from tests.workbench.files import UUIDS, with_companions

from .test_inside import VIDEO, found, in_spec, run

pytestmark = pytest.mark.kernel

MIG_OWN, MIG_OTHER = (f"MIG-{digit * 8}-aaaa-5000-8000-00000000000{digit}" for digit in "21")


def of(report, code):
    return [finding for finding in report.findings if finding["code"] == code]


class TestUsers:
    @pytest.fixture
    def container(self, v2):
        for name in ("nvidia0", "nvidiactl", "nvidia-uvm"):
            os.chown(v2.dev / name, 0, VIDEO)
            (v2.dev / name).chmod(0o660)
        return v2.healthy(0)

    def as_user(self, bench, container, uid, *groups):
        return bench.processes.start(container, user=uid, group=uid, extra_groups=groups)

    def test_an_application_that_is_not_root_below_a_first_process_that_is(self, v2, container):
        self.as_user(v2, container, 1001, VIDEO)
        assert found(v2, container) == {}
        application, worker = (self.as_user(v2, container, 1000) for _ in range(2))

        [finding] = of(run(v2, "doctor"), "node-permissions")
        [named] = of(v2.explain(str(worker.pid)), "node-permissions")

        assert f"process {min(application.pid, worker.pid)} (sleep) runs with uid 1000" in finding["message"]
        assert "/dev/nvidia0 (0660 0:44)" in finding["message"]
        assert (finding["severity"], "44 in the container's /etc/group" in finding["hint"]) == (
            "warning",
            True,
        )
        assert f"process {worker.pid} " in named["message"]

    def test_a_helper_beside_a_working_application_is_no_warning_unless_it_is_named(self, v2, container):
        helper = self.as_user(v2, container, 33)
        # No driver answers here, so an ordinary file stands in for the open device.
        container.as_root("touch /dev/nvidia9")
        with open(f"/proc/{container.process.pid}/root/dev/nvidia9") as device:
            v2.processes.start(container, stdout=device)
        for target, severity in ((container.id, "info"), (str(helper.pid), "warning")):
            assert [f["severity"] for f in of(v2.explain(target), "node-permissions")] == [severity]

    def test_a_nested_containers_user_is_judged_only_when_named(self, v2, container):
        command = ["--pid", "--kill-child", "--setuid=1000", "--setgid=1000", "sh", "-c", "echo; exec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        parent = v2.processes.start(container, *command, program="unshare", **pipes)
        parent.stdout.readline()
        with open(f"/proc/{parent.pid}/task/{parent.pid}/children") as children:
            pid = int(children.read())
        v2.processes.join(container, pid)
        assert found(v2, container) == {}
        assert len(of(v2.explain(str(pid)), "node-permissions")) == 1

    def test_a_named_process_is_judged_among_any_number(self, v2, container):
        for uid in range(2000, 2000 + MAX_PROCESSES + 2):
            last = v2.processes.start(container, user=uid, group=uid, pause=0)
        findings = of(v2.explain(str(last.pid)), "node-permissions")
        assert (len(findings), f"process {last.pid} " in findings[0]["message"]) == (8, True)

    def test_a_named_process_in_a_privileged_container(self, v2):
        nodes = {"nvidia0": "195:0", "nvidiactl": files.CONTROL, "nvidia-uvm": files.UVM}
        everything = [{"allow": True, "access": "rwm"}]
        agent = in_spec(v2, nodes, access="m", rules=everything, granted=nodes.values())
        user = self.as_user(v2, agent, 1000)
        assert found(v2, agent) == {}
        assert v2.explain(str(user.pid)).codes(agent) == {"node-permissions"}


def with_variable(bench, value, *minors):
    options = bench.by_hook(*minors)
    return bench.healthy(*minors, env=[*options["env"], f"CUDA_VISIBLE_DEVICES={value}"])


class TestVisibleDevices:
    def test_the_hosts_index_in_a_container_with_one_gpu(self, v2):
        container, sound = with_variable(v2, "2", 2), with_variable(v2, "0", 1)
        without_gpu = v2.container(env=["CUDA_VISIBLE_DEVICES=2"], granted=())
        report = run(v2, "doctor")
        [finding] = of(report, "cuda-visible-devices")
        assert finding["message"].startswith(
            f"{container.id[:12]}: the container has CUDA_VISIBLE_DEVICES='2'"
        )
        assert (finding["severity"], report.status, report.state(sound)) == ("warning", 0, "ok")
        assert report.of(without_gpu) is None
        assert list(found(v2, container)) == ["cuda-visible-devices"]

    def test_a_processs_own_value_stays_text_and_nothing_else_is_shown(self, v2):
        container = v2.healthy(0)
        env = {"TOKEN": "secret", "MY_CUDA_VISIBLE_DEVICES": "0", "PATH": os.environ["PATH"]}
        value = "\x1b[2J\n\udcff" + "x" * 50_000
        job = v2.processes.start(container, env=env | {"CUDA_VISIBLE_DEVICES": value})
        text = v2.cli("explain", container.id, COLUMNS="1000").stdout
        assert f"process {job.pid} (sleep) has CUDA_VISIBLE_DEVICES='\\x1b[2J\\n\\udcff" in text
        assert not any(part in text for part in ("\x1b", "secret", "x" * 101))

    def test_a_mig_uuid_is_looked_up(self, v2, nvml):
        v2.configure(paths={"nvml_library": nvml})
        caps = files.INSTANCES[:2]
        options = v2.by_hook(1, nodes=[f"nvidia-caps/nvidia-cap{minor}" for minor in caps])
        container = v2.container(
            **options, granted={*with_companions(1), *(f"511:{minor}" for minor in caps)}
        )
        sound = (MIG_OWN, MIG_OWN[:12], "0", f"MIG-{UUIDS[1]}/7/1")
        faulty = (MIG_OTHER, "MIG-33333333", "1", f"MIG-{UUIDS[1]}/2/0")
        for value in (*sound, *faulty):
            v2.processes.start(container, env={"CUDA_VISIBLE_DEVICES": value}, pause=0)

        def named():
            return {f["message"].split("'")[1] for f in of(v2.explain(container.id), "cuda-visible-devices")}

        assert named() == set(faulty)
        v2.configure()
        assert named() == set(faulty[2:]), "without NVML a MIG UUID is not judged"
