"""The commands that do more than call the engine."""
