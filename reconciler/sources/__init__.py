"""Readers for what describes containers and their allocations."""
