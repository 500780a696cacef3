"""Builds the packages. `packaging/build` runs it, and docs/install.md describes it."""
