"""`reconciler history NAME` with 100,000 incidents in the history, against 100.

Both histories are written by the product's own code, with ten made-up incidents for each container. The
figure is the wall time from exec to exit, for the table and for a name that has no incidents. The two
sizes alternate, run by run, with warm caches. It needs no rig.
"""

import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from reconciler import config
from reconciler.incidents import store
from tests.support.product import toml
from tests.unit.incidents import incident

from ..figures import Figure, median

EACH = 10
SIZES = (100, 100_000)


def run(options):
    with tempfile.TemporaryDirectory() as folder:
        configs = {size: _fill(Path(folder, str(size)), size) for size in SIZES}
        for name, rows in (("job-5", EACH), ("unheard-of", 0)):
            times = {size: [] for size in SIZES}
            for size in SIZES * options.pick(15, 3):
                times[size].append(_wall_seconds(configs[size], name, rows))
            few, many = (median(f"{name}, {size:,} incidents", times[size], "s") for size in SIZES)
            yield few
            yield many.at_most_times(2, few, f"{SIZES[0]} incidents")
        size = Path(folder, str(SIZES[1]), "history.db").stat().st_size
        yield Figure(f"the file, with {SIZES[1]:,} incidents", size / 2**20, "MiB")


def _fill(directory, size):
    path = directory.with_suffix(".toml")
    path.write_text(f"[paths]\n{toml({'history': directory})}")
    incidents = []
    for number in range(size // EACH):
        container_id = secrets.token_hex(32)
        for each in (incident(number + 10_000 * loss, f"job-{number}") for loss in range(EACH)):
            subject = each.subject._replace(
                id=container_id, cgroup=f"/system.slice/docker-{container_id}.scope"
            )
            incidents.append(each._replace(subject=subject))
    store.save(config.load(str(path)), sorted(incidents, key=lambda each: each.lost_at))
    return path


def _wall_seconds(path, name, rows):
    command = [sys.executable, "-m", "reconciler", "history", name, "--config", path]
    started = time.monotonic()
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds = time.monotonic() - started
    assert done.stdout.count(" repaired ") == rows, done.stdout
    return seconds
