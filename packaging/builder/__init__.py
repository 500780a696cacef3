"""Builds the packages. `packaging/build` runs it, and docs/building.md describes it."""
