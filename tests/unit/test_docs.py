"""The reference pages cover what the code has, and their links lead somewhere."""

import re
import tomllib
from pathlib import Path

import pytest

from reconciler import config
from reconciler.cli import cli
from reconciler.core.findings import Code
from reconciler.core.incident import Ending, TriggerKind
from reconciler.core.model import State
from reconciler.output.incidents import IncidentReport, ProcessReport, TriggerReport
from reconciler.output.report import ContainerReport, DeviceReport, FindingReport
from reconciler.output.status import ContainerSummary, DaemonReport, Totals

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
METRICS = (ROOT / "reconciler/output/metrics.py").read_text()

COVERED = {
    "runbook": [code.code for code in Code],
    "configuration": [
        *config.Config.model_fields,
        *config.Paths.model_fields,
        *config.Kubernetes.model_fields,
        *config.CgroupRule.model_fields,
    ],
    "commands": [
        *cli.commands,
        *State,
        *ContainerReport.model_fields,
        *DeviceReport.model_fields,
        *FindingReport.model_fields,
        *(name for model in (DaemonReport, Totals, ContainerSummary) for name in model.model_fields),
    ],
    "incidents": [
        *Ending,
        *TriggerKind,
        *(name for model in (IncidentReport, TriggerReport, ProcessReport) for name in model.model_fields),
    ],
    "metrics": re.findall(
        r'(?:_gauge\(|_labelled\(|_per_container\(|^    \(|PREFIX \+ )\s*"(\w+)"', METRICS, re.M
    ),
}


@pytest.mark.parametrize("page", COVERED)
def test_a_reference_page_is_complete(page):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert len(COVERED[page]) > 15
    assert [name for name in COVERED[page] if not re.search(rf"`\[*{name}(_total)?\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_example_cgroups_are_valid_and_match():
    [example] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.S)
    rules = config.Config.model_validate(tomllib.loads(example)).cgroups
    cgroups = ("/mesos/8d3c", "/slurm/uid_1/job_2", "/lxc.payload.trainer", "/system.slice/inference.service")
    assert all(rule.matches(cgroup) for rule, cgroup in zip(rules, cgroups, strict=True))
