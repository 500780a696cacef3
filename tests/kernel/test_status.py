"""`reconciler status` and GET /status, and the advice that the commands give."""

import json
import shlex
import stat
import time

from tests.support.history import unix_time
from tests.support.metrics import parse
from tests.trouble.launch import free_port
from tests.workbench import files


def status(bench):
    done = bench.cli("status", "--output=json")
    return done.returncode, json.loads(done.stdout)


def test_status_needs_a_daemon(v2):
    v2.configure(listen=f"127.0.0.1:{free_port()}")
    for _ in ("before its first start", "with the socket of a killed one"):
        done = v2.cli("status")
        assert (done.returncode, done.stdout) == (2, "")
        assert "no daemon answers" in done.stderr and "once --dry-run" in done.stderr
        v2.daemon().kill()


def test_root_gets_the_whole_report_without_a_port(v2):
    container = v2.healthy(0)
    # Longer than a socket's path may be.
    directory = v2.root / ("long" * 30)
    v2.configure(listen="", dry_run=True, paths={"history": directory})
    started = time.time()
    daemon = v2.daemon()
    code, report = status(v2)
    assert (code, report["detail"], report["daemon"]["dry_run"]) == (0, "full", True)
    assert started < unix_time(report["daemon"]["started_at"]) < unix_time(report["daemon"]["swept_at"])
    assert report["containers"] == v2.once(dry_run=True).containers
    assert stat.S_IMODE((directory / "status.sock").stat().st_mode) == 0o600

    v2.daemon().stop()  # a second daemon leaves the socket to the first
    container.wipe()
    daemon.wait_until(lambda: status(v2)[0] == 1, "drift")
    assert "dry run: losses are reported" in v2.cli("status").stdout
    v2.configure(listen="", paths={"history": v2.root / "moved"})
    daemon.reload()
    daemon.wait_until(lambda: v2.cli("status").returncode == 0, "the repair")
    assert "repairs and prevents" in v2.cli("status").stdout


def test_the_port_tells_no_more_than_the_metrics(v2):
    pod = v2.pod([files.UUIDS[0]], granted=files.with_companions(0), pod_name="has-metrics")
    ignored = v2.pod([files.UUIDS[1]], granted=files.with_companions(1), pod_name="left-alone")
    settings = {"listen": f"127.0.0.1:{free_port()}", "exclude": ["ml/left-alone"]}
    v2.configure(dry_run=True, **settings)
    daemon = v2.daemon()
    pod.wipe()
    v2.history.wait_for("ongoing")
    hurt = v2.processes.job(pod)
    hurt.open()
    v2.once()
    daemon.wait_for("processes_needing_restart", 1)
    pod.wipe()
    daemon.wait_for("container_missing_devices", 4)

    text = daemon.get("/status")
    private = (
        pod.id[:12],
        ignored.id[:12],
        pod.uid,
        "left-alone",
        "195:",
        "/dev/",
        "GPU-",
        "sleep",
        f" {hurt.pid} ",
    )
    assert [word for word in private if word in text] == []
    report = json.loads(text)
    [entry] = report["containers"]
    labels = {value for sample in daemon.samples() for value in sample.labels.values()}
    assert {value for value in entry.values() if isinstance(value, str)} <= labels
    assert (entry["state"], entry["missing_devices"], entry["processes_needing_restart"]) == ("drifted", 4, 1)
    assert (report["totals"]["states"]["ignored"], report["daemon"]["dry_run"]) == (1, True)

    v2.history_file.with_name("status.sock").unlink()
    assert status(v2) == (1, report)
    assert "ml/has-metrics/main  drifted" in v2.cli("status").stdout

    v2.configure(dry_run=True, public_status="full", **settings)
    daemon.reload()
    assert {entry["id"] for entry in json.loads(daemon.get("/status"))["containers"]} == {pod.id, ignored.id}


def test_advice_names_the_setting_and_the_flag_and_keeps_the_config(v2):
    container, excluded = v2.healthy(0).wipe(), v2.healthy(1).wipe()
    v2.configure(exclude=[excluded.id])
    [hint] = [f["hint"] for f in v2.once(dry_run=True).findings if f["code"] == "drift"]
    assert f"`reconciler once --config {v2.config}`" in hint and "dry_run" not in hint

    v2.configure(dry_run=True, exclude=[excluded.id])
    for command in (["once"], ["once", "--dry-run"], ["explain", container.id], ["doctor"]):
        findings = json.loads(v2.cli(*command, "--output=json").stdout)["findings"]
        [hint] = [finding["hint"] for finding in findings if finding["code"] == "drift"]
        assert "dry_run = true" in hint
        assert (f"once {container.id[:12]} --no-dry-run" in hint) == (command[0] == "explain")
    _, *advised = shlex.split(hint.split("`")[1])
    assert advised == ["once", "--no-dry-run", "--config", str(v2.config)]
    assert v2.cli(*advised).returncode == 0
    assert (container.allowed(), excluded.allowed()) == (set(files.with_companions(0)), set())


def test_a_gpu_is_named_so_that_it_cannot_pass_for_an_index(v2):
    container = v2.healthy(2)
    assert " nvidia2 " in v2.cli("once", "--dry-run").stdout
    assert f"/dev/nvidia2 is {files.UUIDS[2]} at " in v2.cli("explain", container.id).stdout


def test_a_config_typo_leaves_a_textfile_that_raises_an_alert(v2):
    def textfile():
        done = v2.cli("once", "--dry-run", "--output=prometheus")
        return done.returncode, {sample.name: sample.value for sample in parse(done.stdout)}

    assert textfile()[1]["gpu_cgroup_check_error"] == 0
    v2.configure(dryrun=True)
    assert textfile() == (2, {"gpu_cgroup_check_error": 1})
