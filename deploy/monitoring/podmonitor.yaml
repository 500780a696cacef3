apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gpu-cgroup-reconciler
  namespace: gpu-cgroup-reconciler
  labels:
    app.kubernetes.io/name: gpu-cgroup-reconciler
spec:
  # Gives job="gpu-cgroup-reconciler", which GpuCgroupDaemonDown and the dashboard select on.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: gpu-cgroup-reconciler
  podMetricsEndpoints:
    - port: metrics
      path: /metrics
      # You create this Secret: see docs/kubernetes.md#without-helm.
      authorization:
        type: Bearer
        credentials: {name: gpu-cgroup-reconciler-token, key: token}
      interval: 30s
      # Otherwise namespace, pod and container name the daemon's pod instead of the GPU workload.
      honorLabels: true
      relabelings:
        # A pod's address means nothing in an alert, and changes with each rollout.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
