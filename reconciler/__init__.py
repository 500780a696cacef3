"""Gives running containers their NVIDIA GPUs back when a device cgroup is rewritten."""

__version__ = "0.3.0"
