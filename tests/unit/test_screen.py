"""The layout: a terminal gets lines that fit and whole words, and a pipe gets whole rows."""

import re

import click
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from reconciler.cli import cli
from reconciler.config import DEFAULT_PATH
from reconciler.output import table
from reconciler.output.report import ContainerReport, FindingReport, Report
from reconciler.output.wrapping import wrap

ID = "0123456789abcdef" * 4
LONG = "ml-research/llama-70b-instruct-finetune-worker-7d9f8b6c5d-x2x9z/pytorch-main"
GPUS = ",".join(f"nvidia{minor}" for minor in range(8))
WHOLE = [ID, LONG, "2026-03-14 09:30:00", "6.3 s", "`systemctl daemon-reload`", "\u8bad\u7ec3" * 9, "1,000"]


@pytest.fixture
def terminal(monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "NO_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)


def container(name, gpus=1, **fields):
    usual = dict.fromkeys(["ignored_because", "namespace", "pod", "container"])
    usual |= {key: [] for key in ("missing", "excess", "restored", "devices")}
    usual |= {"id": ID, "cgroup": "/", "state": "ok", "runtime": "docker", "evidence": "runtime: a request"}
    usual |= {"at_risk": False, "risk": "", "needs_reconciler": True}
    return ContainerReport(name=name, expected=[f"195:{minor}" for minor in range(gpus)], **usual | fields)


def audit(capsys, *containers, findings=()):
    table.audit(Report(containers=containers, findings=findings, sources={}), "Do this.")
    return capsys.readouterr().out.splitlines()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*WHOLE, "a", "word"])), st.integers(0, 20))
def test_wrapping_fits_loses_nothing_and_splits_nothing(words, indent):
    text = wrap(" ".join(words), 80, indent, indent)
    assert max(map(cell_len, (" " * indent + text).split("\n"))) <= 80
    assert text.split() == " ".join(words).split()
    assert all(text.count(word) == words.count(word) for word in WHOLE)


def test_what_is_wider_than_the_terminal_is_divided_between_its_parts_unless_it_is_a_command():
    assert wrap(f"{LONG}-sidecar", 80).split() == [LONG.removesuffix("pytorch-main"), "pytorch-main-sidecar"]
    assert wrap(f"/pod/cri-containerd-{ID}.scope", 80).split() == ["/pod/cri-containerd-", f"{ID}.scope"]
    assert wrap(f"{GPUS},{GPUS}", 64).split() == [f"{GPUS},", GPUS]
    command = f"`reconciler once {LONG} --no-dry-run`"
    assert wrap(f"Run {command} now.", 80).splitlines() == ["Run", command, "now."]


def test_wide_columns_leave_the_row(terminal, capsys):
    assert audit(capsys, container(LONG, 8), container("web", 0))[:7] == [
        "CONTAINER",
        "  STATE  MISSING  PROTECTED      GIVEN BY",
        LONG,
        "  ok     none     by reconciler  docker",
        f"    GPUS: {GPUS}",
        "web",
        "  ok     none     by reconciler  docker",
    ]


def test_a_pipe_gets_whole_rows(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    row = audit(capsys, container(LONG, 8))[1]
    assert re.split("  +", row) == [LONG, "ok", GPUS, "none", "by reconciler", "docker"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"at_risk": True, "evidence": "checkpoint: an allocation"}, ["no, at risk", "kubelet"]),
        ({"needs_reconciler": False, "evidence": "manager: x", "runtime": "slurm"}, ["not needed", "slurm"]),
        ({"needs_reconciler": None, "evidence": "hook: x"}, ["yes", "runtime hook"]),
        ({"at_risk": None, "evidence": "none"}, ["unknown", "-"]),
    ],
)
def test_the_columns_use_plain_words(fields, words, terminal, capsys):
    lines = audit(capsys, container("job", **fields))
    assert re.split("  +", lines[1])[-2:] == words
    assert any(line.startswith("1 of 1 at risk") for line in lines) == bool(fields.get("at_risk"))


def test_a_finding_that_is_cut_short_says_where_the_rest_is(capsys):
    for message, is_cut in (("PID 1 (a) and 3 more", True), ("PID 1 (a)", False)):
        found = FindingReport(
            code="restart-application", message=message, hint="", severity="info", container=ID
        )
        assert ("history --output json" in "".join(audit(capsys, findings=[found]))) == is_cut


@pytest.mark.parametrize("command", [cli, *cli.commands.values()], ids=lambda command: command.name)
def test_help_fits_and_splits_no_path_time_or_command(command):
    text = command.get_help(click.Context(command, info_name=command.name, terminal_width=78))
    assert command is cli or str(DEFAULT_PATH) in text
    for line in text.splitlines():
        assert len(line) <= 80 and not line.endswith("-") and line.count("`") % 2 == line.count('"') % 2 == 0
