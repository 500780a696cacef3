"""Gives running containers their NVIDIA GPUs back when a device cgroup is rewritten."""

import sys

from reconciler.aliases import Finder

__version__ = "0.2.0"

sys.meta_path.insert(0, Finder())
