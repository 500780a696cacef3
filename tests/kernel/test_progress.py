"""The line that shows the progress of a long pass."""

import re

from tests.patches import progress
from tests.support.terminal import as_seen, on_terminal
from tests.workbench.files import with_companions


def test_progress_shows_while_a_pass_waits_and_leaves_no_trace(v2):
    container, flag = v2.gpu_container(0), v2.root / "go"

    def watch(written):
        if "Repairing: 0 of 1 (" in written:
            flag.touch()

    seen = as_seen(on_terminal(v2.command("once", patch=progress.repairs_wait_for(flag)), watch))
    assert container.allowed() == with_companions(0)
    assert re.match(r"\S+Z info restored its devices ", seen) and re.search("^CONTAINER ", seen, re.M)
    assert not re.search(r"\(\d+ s\)", seen)


def test_a_short_pass_and_a_pipe_get_no_progress(v2):
    container, waits = v2.gpu_container(0), progress.repairs_wait_for(v2.root)
    written = on_terminal(v2.command("once", patch=waits + progress.shown_after(3600)))
    assert "1 repaired" in written and not re.search(r"\(\d+ s\)|\r[^\n]", written)

    container.wipe()
    done = v2.cli("once", patch=waits + progress.shown_after(0))
    assert "1 repaired" in done.stdout and not re.search(r"\(\d+ s\)", done.stdout + done.stderr)
