"""Kubernetes Events for pods that lose their GPUs. The client is imported only if Events are enabled."""
