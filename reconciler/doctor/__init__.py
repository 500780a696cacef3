"""Faults that look like ours, and advice. Only `explain` and `doctor` use these."""
