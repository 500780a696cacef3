"""Thin adapters that keep the first release's Python interface working. `aliases.py` lists them."""
