"""States of the heap that a daemon reaches only after hours."""

import signal
from pathlib import Path

from . import patch, replace

_BLOCK = 64 * 1024


@patch
def gaps_on_sigusr1(mebibytes, done):
    """Frees that much between blocks that stay, and then makes the file `done`."""
    from reconciler.daemon import heap

    kept = []

    def make_gaps(*_):
        blocks = [b"x" * _BLOCK for _ in range(mebibytes * 1024**2 // _BLOCK)]
        kept.extend(blocks[::-32])
        del blocks
        Path(done).touch()

    replace(heap, TRIM_INTERVAL=0.1)
    signal.signal(signal.SIGUSR1, make_gaps)
