"""Hand-made nodes: real cgroups and processes below one throwaway cgroup, with generated bundles.

The rig runs real engines. This is for what they cannot be made to do: any program, any layout, any fault.
Nothing here shares code with the product, so the kernel and these files are an independent oracle.
"""

import os

# LONG_TESTS=1 runs the randomised and repeated tests at full size.
LONG = os.environ.get("LONG_TESTS") == "1"


def size(quick, long):
    return long if LONG else quick
