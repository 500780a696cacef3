apiVersion: v1
kind: Namespace
metadata:
  name: gpu-cgroup-reconciler
  labels:
    # The baseline profile forbids hostPID, hostPath and SYS_ADMIN.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
