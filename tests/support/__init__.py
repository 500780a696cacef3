"""What the workbench, the namespace rig, the QEMU guest and the benchmarks have in common.

node.py has what a rig and a guest must give. The containers, engines and daemons here build on that.
Nothing here imports the product, so that the two cannot agree on a mistake.
"""

import os

# LONG_TESTS=1 runs the randomised and repeated tests at full size.
LONG = os.environ.get("LONG_TESTS") == "1"


def size(quick, long):
    return long if LONG else quick
