"""The driver and the toolkit: which GPUs exist, and how the hook is set up."""
