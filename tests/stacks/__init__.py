"""Engines, schedulers and system containers, each run for real in the rig on Debian 13 and sid."""
