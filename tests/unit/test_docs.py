"""The reference pages cover what the code has, and their links lead somewhere."""

import re
import tomllib
from pathlib import Path

import pytest

from builder import manual
from reconciler import __version__, config
from reconciler.cli import cli
from reconciler.core.findings import Code
from reconciler.core.status import State
from reconciler.doctor.report import CdiReport
from reconciler.incidents.incident import Ending, TriggerKind
from reconciler.output.report import (
    ContainerReport,
    DeviceReport,
    FindingReport,
    IncidentReport,
    ProcessReport,
    TriggerReport,
)
from reconciler.output.status import ContainerSummary, DaemonReport, Totals

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
METRICS = "".join(
    (ROOT / "reconciler" / name).read_text() for name in ("output/metrics.py", "base/counters.py")
)
MODELS = (
    *(config.Config, config.Paths, config.Kubernetes, config.Http, config.CgroupRule),
    *(ContainerReport, DeviceReport, FindingReport, DaemonReport, Totals, ContainerSummary),
    *(IncidentReport, TriggerReport, ProcessReport, CdiReport),
)

COVERED = {
    "runbook": [*(code.code for code in Code), *Ending, *TriggerKind],
    "configuration": [
        *cli.commands,
        *State,
        *(name for model in MODELS for name in model.model_fields),
    ],
    "monitoring": re.findall(
        r'(?:_gauge\(|_labelled\(|_per_container\(|_counter\(|_by_result\(|PREFIX \+ )\s*"(\w+)"',
        METRICS,
        re.M,
    ),
}

# What released alerts, messages, source, units and manifests point to. Those copies can no longer be changed.
RELEASED_LINKS = [
    "docs/architecture.md",
    "docs/configuration.md",
    "docs/install.md",
    "docs/kubernetes.md",
    "docs/monitoring.md",
    "docs/monitoring.md#when-the-check-cannot-run",
    "docs/runbook.md",
    "docs/runbook.md#excess-access",
    "docs/runbook.md#find-the-cause",
    "docs/runbook.md#find-the-processes-to-restart",
    "docs/runbook.md#repair-fight",
    "docs/runbook.md#see-what-happened",
    "docs/runbook.md#source-down",
    "docs/runbook.md#stalled-daemon",
    "docs/runbook.md#unknown-containers",
    "docs/runbook.md#unrepaired-drift",
    "docs/runbook.md#when-the-history-cannot-be-written",
    "docs/security.md",
]


def leads_somewhere(link, start):
    """`start` is the page that holds the link."""
    path, _, anchor = link.partition("#")
    target = start.parent / path if path else start
    if not (anchor and target.exists()):
        return target.exists()
    prose = re.sub(r"```.*?```", "", target.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def broken_links(page):
    links = re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())
    return [link for link in links if not leads_somewhere(link, page)]


@pytest.mark.parametrize("page", COVERED)
def test_a_reference_page_is_complete(page):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert len(COVERED[page]) > 15
    assert [name for name in COVERED[page] if not re.search(rf"`\[*{name}(_total)?\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    assert broken_links(page) == []


def test_released_links_still_work():
    assert [link for link in RELEASED_LINKS if not leads_somewhere(link, README)] == []


def test_links_in_messages_alerts_the_unit_the_packages_and_the_chart_work():
    links = {
        (str(file.relative_to(ROOT)), link)
        for folder in ("reconciler", "deploy", "packaging", "systemd", "config")
        for file in (ROOT / folder).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
        for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())
    }
    assert ("deploy/monitoring/alerts.yml", "docs/runbook.md#unrepaired-drift") in links
    assert sorted((file, link) for file, link in links if not leads_somewhere(link, README)) == []


def test_the_packages_ship_every_page_with_working_links(tmp_path):
    manual.write(tmp_path, "site-functions", 0)
    shipped = [tmp_path / "doc/gpu-cgroup-reconciler" / page.relative_to(ROOT) for page in PAGES]
    assert [link for page in shipped for link in broken_links(page)] == []


def test_the_manual_uses_only_commands_and_flags_that_exist():
    text = "\n".join(page.read_text() for page in PAGES)
    uses = re.findall(r"(?:`|sudo |sudo \$|bin/|-- |^)reconciler ([a-z-]+)([^`#&|>\n]*)", text, re.M)
    assert len(uses) > 30
    for name, rest in uses:
        flags = {flag for option in cli.commands[name].params for flag in option.opts + option.secondary_opts}
        assert set(re.findall(r"--[\w-]+", rest)) <= flags, f"reconciler {name}{rest}"


def test_the_changelog_and_the_image_commands_have_this_version():
    versions = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)
    assert versions[0] == __version__ and __version__ not in versions[1:]
    tags = re.findall(r"gpu-cgroup-reconciler:(\d[\d.]*)", (ROOT / "docs/kubernetes.md").read_text())
    assert set(tags) == {__version__}


def test_the_example_cgroups_are_valid_and_match():
    example = "".join(re.findall(r"```toml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.S))
    rules = config.Config.model_validate(tomllib.loads(example)).cgroups
    cgroups = ("/mesos/8d3c", "/system.slice/inference.service")
    assert all(rule.matches(cgroup) for rule, cgroup in zip(rules, cgroups, strict=True))
