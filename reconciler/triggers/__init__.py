"""Triggers. They only say which container to look at, and when."""
