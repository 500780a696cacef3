"""Hand-made nodes: real cgroups and processes below one throwaway cgroup, with generated bundles.

The rig runs real engines. This is for what they cannot be made to do: any program, any layout, any fault.
Nothing here shares code with the product, so the kernel and these files are an independent oracle.
"""

from tests.support import LONG, size

__all__ = ["LONG", "size"]
