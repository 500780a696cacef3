"""The summaries say how many healthy containers the next reload would hit, and what to do."""

from tests.rig import GPUS


def test_three_of_three_at_risk_under_a_dry_run(rig):
    for gpu in GPUS[:3]:
        rig.docker.run("--gpus", f"device={gpu.uuid}")
    rig.reconciler.configure(dry_run=True)
    rig.reconciler.start().wait_until(lambda: "3 of 3" in rig.reconciler("status").stdout, "the forecast")
    run_once = "Run `reconciler once --no-dry-run`"
    for command, advice in {
        "once": run_once,
        "doctor": run_once,
        "status": "End the daemon's dry run",
    }.items():
        done = rig.reconciler(command)
        assert done.returncode == 0
        assert "GPU containers: 3 ok.\n3 of 3 at risk: the next `systemctl daemon-reload`" in done.stdout
        assert advice in done.stdout

    protected = rig.reconciler("once", "--no-dry-run").stdout
    assert protected.count(" by reconciler  docker\n") == 3 and "at risk" not in protected
