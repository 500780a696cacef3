"""Decides which devices a container should have, without any I/O. Start at `decision.decide`."""
