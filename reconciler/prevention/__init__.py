"""Tells systemd about a container's devices, so that its next rewrite leaves them."""
