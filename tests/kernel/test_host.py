"""Every JSON document names its node. unit/test_history_summary.py checks that of `history`."""

import json
import os

from reconciler.output.status import StatusReport


def test_every_document_names_the_node(v2, monkeypatch):
    container = v2.healthy(0)
    assert v2.once()["host"] == os.uname().nodename.lower()

    monkeypatch.setenv("NODE_NAME", "gpu-7")
    daemon = v2.daemon()
    assert v2.once()["host"] == v2.explain(container.id)["host"] == "gpu-7"
    for command in (["release", container.id], ["doctor"]):
        assert json.loads(v2.cli(*command, "--output=json").stdout)["host"] == "gpu-7", command
    assert json.loads(v2.cli("status", "--output=json", NODE_NAME="").stdout)["host"] == "gpu-7"

    served = json.loads(daemon.get("/status"))
    assert served.pop("host") == "gpu-7"
    # A daemon of 0.2.0 sends none, and it runs on the node of the command that asks it.
    monkeypatch.setenv("NODE_NAME", "gpu-8")
    assert StatusReport.model_validate_json(json.dumps(served)).host == "gpu-8"
