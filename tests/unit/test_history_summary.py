"""`history --until`, and the summary: who was hit last night, by what, and for how long?"""

import json
import re
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from reconciler import config
from reconciler.base.errors import ReconcilerError
from reconciler.cli import cli
from reconciler.incidents import store
from reconciler.incidents.incident import AffectedProcess, Ending, Trigger, TriggerKind
from reconciler.incidents.processes import boot_id
from reconciler.output import summary
from tests.support.product import toml

from .incidents import incident

BOOT = int(time.time()) - 100_000
RELOAD = Trigger(TriggerKind.DAEMON_RELOAD, "systemd was reloaded", BOOT + 100)
UPDATE = Trigger(TriggerKind.RUNTIME_UPDATE, "runc updated it", BOOT + 300)


@pytest.fixture
def history(tmp_path, monkeypatch):
    """Stores the incidents, and returns a function that runs the command."""
    monkeypatch.setattr("signal.signal", lambda *_: None)  # pytest keeps its own SIGPIPE
    path = tmp_path / "reconciler.toml"
    path.write_text("[paths]\n" + toml({"history": tmp_path / "history", "cgroup": tmp_path}))

    def run(*arguments):
        return (
            CliRunner()
            .invoke(cli, ["history", f"--config={path}", *arguments], catch_exceptions=False)
            .stdout
        )

    def fill(*incidents):
        store.save(config.load(str(path)), [each._replace(booted_at=BOOT) for each in incidents])
        return run

    return fill


def night():
    return (
        incident(100, "web", seconds=2, trigger=RELOAD),
        incident(100, "job", seconds=5, trigger=RELOAD),
        incident(300, "job", seconds=10, trigger=UPDATE),
    )


@pytest.mark.parametrize(
    ("since", "until", "names"),
    [(0, 99, []), (0, 100, ["web", "job"]), (103, 104, ["job"]), (106, 299, []), (104, 301, ["job", "job"])],
)
def test_an_incident_is_listed_if_it_overlaps_the_window(history, since, until, names):
    found = json.loads(history(*night())("-S", f"@{BOOT + since}", "-U", f"@{BOOT + until}", "-ojson"))
    assert [each["name"] for each in found["incidents"]] == names
    assert found["summary"]["incidents"] == len(names)


def test_a_loss_that_was_found_later_may_have_begun_in_the_window(history):
    run = history(incident(500, good_at=200, is_exact=False))
    assert "repaired" in run("job", f"--until=@{BOOT + 300}")
    assert run("job", f"--until=@{BOOT + 199}") == "No incidents.\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--until=soon"], "--until: 'soon' is not a time"),
        (["--since=soon", "--until=now"], "--since: 'soon' is not a time"),
        (["--since=1h", "--until=2h"], "--until '2h' is earlier than --since '1h'"),
    ],
)
def test_errors_name_the_flag(history, arguments, message):
    with pytest.raises(ReconcilerError, match=message):
        history()(*arguments)


def test_the_summary_is_by_trigger_and_container_with_the_worst_first(history, monkeypatch):
    run = history(*night())
    assert [re.split("  +", line) for line in run("--summary").splitlines() if line] == [
        ["TRIGGER", "CONTAINERS", "INCIDENTS", "TOTAL OUTAGE", "LONGEST"],
        ["runtime-update", "1", "1", "10.0 s", "10.0 s"],
        ["daemon-reload", "2", "2", "7.0 s", "5.0 s"],
        ["CONTAINER", "INCIDENTS", "TOTAL OUTAGE", "LONGEST", "TRIGGERS"],
        ["job", "2", "15.0 s", "10.0 s", "daemon-reload, runtime-update"],
        ["web", "1", "2.0 s", "2.0 s", "daemon-reload"],
        ["3 incidents in 2 containers. Total outage: 17.0 s. Longest: 10.0 s."],
    ]
    assert run().startswith("LOST") and run().endswith(run("--summary"))
    monkeypatch.setenv("NODE_NAME", "gpu-7")
    alone = json.loads(run("--summary", "-ojson"))
    assert (list(alone), alone["host"]) == (["version", "host", "summary"], "gpu-7")
    job = alone["summary"]["by_container"][0]
    assert (job["outage_seconds_at_most"], job["triggers"]) == (15, {"daemon-reload": 1, "runtime-update": 1})


def test_repeats_count_and_make_the_lengths_lower_bounds(history):
    run = history(incident(100, seconds=2, repeats=49))
    assert "50 incidents in 1 container. Total outage: 2.0 s or more. Longest: 2.0 s or more." in run(
        "--summary"
    )
    assert json.loads(run("-ojson"))["summary"]["outage_seconds_at_most"] is None
    assert "(+N) That many later losses" in run()


def test_an_inexact_start_gives_a_range(history):
    run = history(incident(100, seconds=2, good_at=90, is_exact=False), incident(200, seconds=5))
    assert "Total outage: 7.0 s to 17.0 s. Longest: 5.0 s to 12.0 s." in run()


def test_an_ongoing_outage_has_no_upper_bound(history):
    lost = incident(1, ending=Ending.ONGOING, ended_at=float("inf"), is_end_exact=False)
    run = history(lost._replace(subject=lost.subject._replace(boot=boot_id(), init_pid=0)))
    assert re.search(r"1 ongoing\. Total outage: .* so far\. Longest: .* so far\.", run("--summary"))
    assert json.loads(run("-ojson"))["summary"]["longest_outage_seconds_at_most"] is None


def test_the_table_says_where_the_other_processes_are(history):
    refused = tuple(AffectedProcess(pid, 6.0, "python", refused_at=100.001) for pid in range(10, 15))
    text = history(incident(100, processes=refused))()
    assert "and 2 more" in text and "Add `--output json` for the rest" in text


def test_every_field_of_the_summary_is_documented():
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    models = summary.Summary, summary.TriggerOutages, summary.ContainerOutages
    assert [name for model in models for name in model.model_fields if f"`{name}`" not in page] == []
