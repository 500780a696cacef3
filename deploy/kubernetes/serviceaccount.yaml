# It has no role: with Events off the daemon never calls the API server. OpenShift binds an SCC to it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-cgroup-reconciler
automountServiceAccountToken: false
