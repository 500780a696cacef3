"""The commands' implementations, and their helpers."""
