"""Kubernetes Events for pods that lose their GPUs. Only a child process imports the client library."""
