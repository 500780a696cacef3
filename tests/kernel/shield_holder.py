"""Holds a shield over the cgroup directory that it is given, until its standard input closes."""

import sys

from reconciler.prevention.shield import Shields

with Shields().over(sys.argv[1]):
    print("up", flush=True)
    sys.stdin.read()
