"""The daemon's tasks for the slow sources. None repairs anything: each learns, and asks for a look."""
