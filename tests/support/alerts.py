"""The shipped alert rules, evaluated by promtool on a page that the product really served."""

import json
import subprocess
import tempfile
from pathlib import Path

from .metrics import parse

RULES = Path(__file__).parents[2] / "deploy/monitoring/alerts.yml"
MINUTES = 20


def assert_firing(page, *names):
    """Just these alerts fire, if the node stays as that page shows it."""

    def series(sample):
        labels = ",".join(f"{key}={json.dumps(value)}" for key, value in sample.labels.items())
        return {"series": f"{sample.name}{{{labels}}}", "values": f"{sample.value:f}+0x{MINUTES}"}

    check = {
        "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [{"labels": f'{{alertname="GpuCgroup{name}"}}', "value": 1} for name in names],
    }
    # The test's clock starts in 1970, so the daemon's start time would lie in its future.
    inputs = [series(sample) for sample in parse(page) if sample.name.startswith("gpu_cgroup_")]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"rule_files": [str(RULES)], "tests": [case]}, file)
        file.flush()
        done = subprocess.run(["promtool", "test", "rules", file.name], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
