"""The driver and the toolkit: which GPUs exist, and what their names mean."""
