"""Modules that also run inside a rig or a guest, from /opt/rig. Each needs only the standard library."""
