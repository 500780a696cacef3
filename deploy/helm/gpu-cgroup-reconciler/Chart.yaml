apiVersion: v2
name: gpu-cgroup-reconciler
description: Gives running containers their NVIDIA GPUs back when a device cgroup is rewritten
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.19.0-0"
keywords: [gpu, nvidia, cgroup]
