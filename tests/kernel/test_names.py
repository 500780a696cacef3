"""Names and patterns that match nothing."""

import pytest

from tests.support.report import Report
from tests.workbench import files
from tests.workbench.files import UUIDS

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("command", ["explain", "once"])
def test_a_name_that_matches_nothing_is_an_error_with_suggestions(v2, command):
    pod = v2.pod([UUIDS[0]], pod_name="job-x")
    v2.pod([UUIDS[1]], pod_name="notebook")

    result = v2.cli(command, "job-x")

    assert (result.returncode, result.stdout, pod.allowed()) == (2, "", set())
    assert "Did you mean ml/job-x? " in result.stderr
    assert "`reconciler history NAME --config " in result.stderr
    assert pod.id in v2.cli(command, "ml/job-x", "-o", "json").stdout
    assert "Did you mean" not in v2.cli(command, "postgres").stderr


def test_a_suggestion_stays_text(v2):
    v2.pod([UUIDS[0]], pod_name="job-x\x1b[2J\nerror: forged")
    v2.container(annotations={"nerdctl/name": "job-x" * 20_000})
    _, hint = v2.cli("explain", "job-x").stderr.splitlines()
    assert hint.startswith("hint: Did you mean ml/job-x\\x1b[2J\\nerror: forged? ")


def notes(bench):
    report = Report.printed_by(bench.cli("doctor", "-o", "json"))
    return report.status, [f for f in report.findings if f["code"] == "unmatched-pattern"]


def test_doctor_notes_each_pattern_that_matches_nothing(v2):
    v2.healthy(0, make=v2.pod, pod_name="job-x")
    plain = v2.container()
    v2.cgroup("/slurm/uid_1/job_2")
    rules = '[[cgroups]]\nmatch = "/slurm/*/job_*"\n[[cgroups]]\nmatch = "/slurm/job_*"'
    v2.configure(rules, exclude=["ml/*", "ml/job-x", plain.id, "job-x"])

    status, (pattern, rule) = notes(v2)

    assert (status, pattern["severity"], rule["severity"]) == (0, "info", "info")
    assert "'job-x'" in pattern["message"]
    assert pattern["hint"].startswith("Did you mean ml/job-x? ")
    assert "'/slurm/job_*'" in rule["message"]
    assert "unmatched-pattern" not in v2.once(dry_run=True).codes


def test_a_long_list_gives_few_notes(v2):
    v2.configure(exclude=[f"job-{number}" for number in range(4000)])
    _, found = notes(v2)
    assert (len(found), "3984 more" in found[-1]["message"]) == (17, True)


def test_exclude_is_not_judged_while_docker_cannot_name_the_containers(v2):
    v2.container("/docker/{id}", "run/containerd/io.containerd.runtime.v2.task/moby/{id}")
    files.write(v2.root / "run/docker.sock", "")
    v2.configure(exclude=["web"])
    assert notes(v2) == (0, [])
