"""The incident history on disk. Every call here may block, so the daemon makes them in a thread."""
