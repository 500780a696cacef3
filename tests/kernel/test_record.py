"""The record on the cgroup: who writes it, who cannot, and what happens without it."""

import json
import os
import subprocess
import sys

import pytest

from tests.patches import kernels
from tests.workbench import files
from tests.workbench.files import UUIDS, with_companions

pytestmark = pytest.mark.kernel

RECORD = "trusted.gpu-cgroup-reconciler.record"


def test_who_keeps_it(bench):
    container, plain = bench.healthy(0), bench.container()
    for command in (["once", "--dry-run"], ["explain", container.id], ["doctor"]):
        bench.cli(*command)
    bench.configure(dry_run=True)
    bench.cli("once")
    assert os.listxattr(container.path) == []

    before = container.filter()
    bench.daemon()
    assert (os.listxattr(container.path), os.listxattr(plain.path)) == ([RECORD], [])
    assert container.filter() == before


def test_a_dry_run_that_is_asked_to_record_lets_a_later_pass_repair(bench):
    container, damaged = bench.healthy(0), bench.healthy(1).wipe()
    before = container.filter(), damaged.filter()
    bench.configure(dry_run=True)
    assert bench.cli("once", "--record").returncode == 1
    assert (container.filter(), damaged.filter()) == before

    # Now only the record tells what it had.
    bench.set_toolkit(no_cgroups=True)
    container.erase()
    bench.once(container.id)
    assert container.allowed() == with_companions(0)


def test_names_limit_a_pass(bench):
    named, other = bench.healthy(0).wipe(), bench.healthy(1).wipe()
    bench.configure(dry_run=True)
    assert bench.cli("once", named.id, "nothing", "--no-dry-run").returncode == 2
    assert (bench.cli("once", named.id).returncode, named.allowed()) == (1, set())
    assert bench.cli("once", named.id, "--no-dry-run").returncode == 0
    assert (named.allowed(), other.allowed(), os.listxattr(other.path)) == (with_companions(0), set(), [])


def test_format_1_is_read_as_documented(bench):
    container = bench.healthy(0, 1).erase()
    started = int((bench.proc / f"{container.process.pid}/stat").read_text().rpartition(") ")[2].split()[19])
    observation = {
        "given": [[1, 195, 1, 1], [1, 195, 255, 255], [2, 508, 0, 1]],
        "unproven": [],
        "gpus": [[files.BUSES[1], 1, UUIDS[1].lower()]],
        "allocations": [["nvidia.com/gpu", [UUIDS[1].lower()], [UUIDS[1].lower()], [], ""]],
        "allotted": [[1, 1, 1]],
        "pinned": [],
        "vouched": False,
    }
    record = {"v": 1, "run": [container.process.pid, started], "observation": observation, "held": []}
    record |= {"filter": [], "unit": [], "following": [], "narrowed": [], "repairing": False, "imported": 0}
    os.setxattr(container.path, RECORD, json.dumps(record).encode())
    assert bench.once().of(container)["evidence"].startswith("checkpoint")
    assert container.allowed() == with_companions(1)
    assert json.loads(os.getxattr(container.path, RECORD))["observation"] == observation


def test_it_ends_with_the_run(bench):
    first = bench.healthy(0)
    bench.once()
    first.stop()
    first.detach()
    second = bench.gpu_container(1, id=first.id)
    if second.version == 2:
        second.replace_programs()
    bench.once()
    assert second.allowed() == with_companions(1)


@pytest.mark.parametrize(
    ("data", "is_kept"), [(b'{"v":2}', True), (b'{"v":1,"run":7}', False), (b"\xff", False)]
)
def test_one_that_cannot_be_read_is_not_believed(bench, data, is_kept):
    container = bench.healthy(0).wipe()
    os.setxattr(container.path, RECORD, data)
    assert "record-not-kept" in bench.once(dry_run=True).messages(container)
    assert (bench.once().state(container), container.allowed()) == ("repaired", with_companions(0))
    assert (os.getxattr(container.path, RECORD) == data) == is_kept


def test_where_the_kernel_refuses_it_memory_serves(bench):
    pod = bench.healthy(0, 1, variable="all", make=bench.pod, ids=[UUIDS[1]])
    daemon = bench.daemon(patch=kernels.refused_attributes())
    assert daemon.metric('findings{code="record-not-kept"}') == 1
    bench.set_toolkit(no_cgroups=True)
    bench.entries.clear()
    bench.allocate()
    for _ in range(2):
        pod.erase().wait_for(with_companions(1))
    assert os.listxattr(pod.path) == []


def test_a_tenant_who_owns_the_cgroup_cannot_write_one(bench):
    donor, tenant = bench.healthy(0), bench.container()
    bench.once()
    record = json.loads(os.getxattr(donor.path, RECORD)) | {"run": None}
    os.chown(tenant.path, 1000, 1000)
    script = f"""
import ctypes, os, sys
cgroup = os.open(sys.argv[1], os.O_RDONLY)
os.setgid(1000), os.setuid(1000)
assert ctypes.CDLL(None).unshare(0x10000000) == 0  # it has every capability in a user namespace
for name in {(RECORD, RECORD.replace("trusted", "user"))}:
    try:
        os.setxattr(cgroup, name, sys.argv[2].encode())
    except OSError as error:
        print(name, error.strerror)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tenant.path, json.dumps(record)], capture_output=True, text=True
    )
    assert done.stdout.startswith(f"{RECORD} Operation not permitted"), done.stderr
    assert (bench.once().of(tenant), tenant.allowed()) == (None, set())
