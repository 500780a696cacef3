"""Stand-ins for NVIDIA's software. They behave as toolkit 1.17 does in legacy mode.

They need only the standard library, and share no code with the reconciler, so that the two cannot agree
on a mistake. The scripts import this folder from /opt/rig. tests/toolkit compares them with the real ones.
"""
