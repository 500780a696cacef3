"""Before Linux 5.11, all of root's BPF programs count against the RLIMIT_MEMLOCK of whoever loads one."""

from types import SimpleNamespace

import pytest

from tests.deploy.support import HOME
from tests.qemu.arm64_node import OWN, booted
from tests.qemu.machine import wait_for
from tests.qemu.product import UNIT, Reconciler
from tests.qemu.test_linux_5_10 import LOW_LIMIT, daemonset_capabilities, once
from tests.rig import GPUS, NVIDIA_DEVICES
from tests.support.container import KMSG

pytestmark = [pytest.mark.debian(11), pytest.mark.own_boot]

JOBS = 24
JOB = "[Service]\nExecStart=/bin/sleep infinity\nDevicePolicy=closed\nSlice=system.slice\n"
JOBS_CONFIG = f'[[cgroups]]\nmatch = "/system.slice/job@*.service"\ngpus = ["{GPUS[0].uuid}"]\n'
# dash asks the kernel with access(2), which consults the device cgroup.
PROBE_JOBS = """
cd /run/rig/nodes
for job in /sys/fs/cgroup/system.slice/job@*.service; do (
    echo 0 >$job/cgroup.procs
    printf job
    for node in {numbers}; do if [ -r $node ] && [ -w $node ]; then printf ' %s' $node; fi; done
    echo
) done
"""


@pytest.fixture
def node(cgroups, tmp_path):
    with booted(cgroups, "deb", tmp_path, is_bare=True) as machine:
        machine.run(f"{HOME}/service unit /usr/lib/systemd/system")
        node = SimpleNamespace(machine=machine, run=machine.run, reconciler=Reconciler(machine))
        yield node
        print(machine.run(f"journalctl --quiet --lines=40 --unit={UNIT}"))
        node.reconciler.stop()


@pytest.mark.parametrize("cgroups", ["v2"])
def test_many_repairs_under_a_low_memlock_limit(node, record):
    def allowed():
        answers = node.run(PROBE_JOBS.format(numbers=" ".join({*NVIDIA_DEVICES, KMSG})))
        return [set(line.split()[1:]) for line in answers.splitlines()]

    def lose():
        node.machine.systemctl("daemon-reload")
        assert allowed() == [set()] * JOBS

    drop_in = f"/run/systemd/system/{UNIT}.d/memlock.conf"
    node.machine.write(drop_in, f"[Service]\nLimitMEMLOCK={LOW_LIMIT}\n")
    node.machine.write("/run/systemd/system/job@.service", JOB)
    node.run(f"systemctl start $(seq --format=job@%g {JOBS})")
    node.reconciler.configure(JOBS_CONFIG, prevent=False)
    capabilities = daemonset_capabilities()

    lose()
    report = once(node, capabilities - {"SYS_RESOURCE"})
    assert {entry["state"] for entry in report.containers} == {"failed"}
    failures = [finding["message"] for finding in report.findings if finding["code"] == "repair-failed"]
    assert sum("locked-memory limit of 64 KiB" in message for message in failures) == JOBS
    assert allowed() == [set()] * JOBS

    # Without the capability it can still raise the soft limit to the hard one.
    assert once(node, capabilities - {"SYS_RESOURCE"}, f"{LOW_LIMIT}:{1024 * 1024}").status == 0
    assert allowed() == [OWN] * JOBS

    lose()
    assert once(node, capabilities).status == 0
    assert allowed() == [OWN] * JOBS

    lose()
    node.reconciler.start(text=JOBS_CONFIG, prevent=False)
    wait_for(lambda: allowed() == [OWN] * JOBS, "the repairs")
    assert node.reconciler.repairs("failed") == 0
    record(f"systemd's default limit is {node.run('systemctl show --value -p DefaultLimitMEMLOCK')} bytes")
