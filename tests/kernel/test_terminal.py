"""The commands on a real terminal of 80 columns. unit/test_screen.py has the rules of the layout."""

import re

from rich.cells import cell_len

from tests.support.terminal import WIDTH, as_seen, on_terminal
from tests.workbench.files import UUIDS

POD = "llama-70b-instruct-finetune-\u8bad\u7ec3-worker-pool-a-7d9f8b6c5d-x2x9z"
NAME = f"ml/{POD}/main"


def test_every_command_fits_and_splits_no_name_id_time_or_command(v2):
    pod = v2.pod(UUIDS, pod_name=POD)

    def shows(arguments, *whole):
        text = as_seen(on_terminal(v2.command(*arguments)))
        assert [each for each in whole if each not in text] == [], text
        assert not re.search(r"\d{4}-\d\d-\d\d$", text, re.M), text
        # Only a command may be wider, so that it can be copied.
        assert all(re.fullmatch("`.*`.?", line) for line in text.splitlines() if cell_len(line) > WIDTH), text

    shows(["once"], NAME, "nvidia0,nvidia1,nvidia2,nvidia3", "restored its devices")
    shows(["explain", "main"], NAME, pod.id, *UUIDS)
    shows(["history"], NAME, "[1] For 1 incident")
    shows(["explain", "nothing"], f"`reconciler once --dry-run --config {v2.config}`")
    shows(["once", "--trust-mounts"], "--all.")
    v2.daemon()
    shows(["status"], NAME, "PROTECTED")
    shows(["release", "main"], NAME, "/dev/nvidia3")
