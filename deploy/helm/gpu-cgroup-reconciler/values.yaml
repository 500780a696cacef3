# docs/kubernetes.md explains these values, and gives the reason for each privilege and mount.

image:
  # No image is published. Build one as docs/kubernetes.md says, push it, and name it here.
  repository: gpu-cgroup-reconciler
  # If empty, the chart's appVersion is used.
  tag: ""
  # "sha256:...". It takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Report losses, but do not repair them.
dryRun: false

events:
  # Write Events on pods, for each loss, repair and signal. Without them the pod has no API token.
  enabled: true

# "generic", "openshift", "gke", "talos" or "microk8s". "auto" recognises OpenShift and GKE.
# k3s, RKE2 and k0s are generic.
platform: auto

# Any key of reconciler.toml; see docs/configuration.md. A change replaces the pods.
# The paths here are the pod's, which has the node's directories under /host.
config:
  # Where the kubelet's probes and Prometheus reach the pod. On an IPv6 cluster, "[::]:19195".
  listen: "0.0.0.0:19195"
  paths:
    root: /host
  kubernetes:
    # Stand by while the node's own service repairs.
    defer_to_host: true

# The metrics name every tenant's GPU pods, so the port asks for a bearer token. Probes need none.
token:
  # With false and no tls.clientCASecret, any pod can read them.
  enabled: true
  # A Secret of your own, with the key `token`. If empty, the chart makes one, with a random token.
  existingSecret: ""
tls:
  # A Secret with tls.crt and tls.key, and ca.crt for the PodMonitor. If set, the port speaks only TLS.
  existingSecret: ""
  # A Secret with ca.crt. A client certificate that this CA has signed is as good as the token.
  clientCASecret: ""

# The paths of these directories on the nodes.
hostPaths:
  # The incident history, which outlives the pod. It must be writable.
  history: /var/lib/gpu-cgroup-reconciler
  # The kubelet's checkpoint, and its podLogsDir.
  devicePlugins: /var/lib/kubelet/device-plugins
  podLogs: /var/log/pods
  # The GPU Operator's hostPaths.driverInstallDir and toolkit.installDir.
  driverRoot: /run/nvidia/driver
  toolkit: /usr/local/nvidia

nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
affinity: {}
priorityClassName: system-node-critical
runtimeClassName: ""
rollingUpdate:
  maxUnavailable: 10%

resources:
  requests:
    cpu: 50m
    memory: 128Mi
  limits:
    # A whole CPU, because throttling the daemon makes a container's outage longer.
    cpu: "1"
    memory: 256Mi

podSecurityContext: {}
securityContext:
  # true lets NVML open the GPUs, to look up MIG ids.
  privileged: false
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    add: [SYS_ADMIN, NET_ADMIN, DAC_READ_SEARCH, SYS_PTRACE, SYS_RESOURCE, KILL]
  seccompProfile:
    type: RuntimeDefault
  # The runtimes' default profiles forbid D-Bus, and looking at other processes.
  appArmorProfile:
    type: Unconfined
  seLinuxOptions:
    type: spc_t

startupProbe:
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 60
readinessProbe:
  periodSeconds: 10
  timeoutSeconds: 5
livenessProbe:
  periodSeconds: 20
  timeoutSeconds: 5

# These two need the Prometheus Operator. kube-prometheus-stack selects both by the label `release`.
podMonitor:
  enabled: false
  additionalLabels: {}
  interval: 30s
  # If empty, Prometheus's default is used.
  scrapeTimeout: ""
  # With TLS, its keys replace the chart's: `ca` from tls.existingSecret, and the full name as `serverName`.
  tlsConfig: {}
  relabelings: []
  metricRelabelings: []
prometheusRule:
  enabled: false
  additionalLabels: {}
  # The names of alerts to leave out.
  disabled: []
  # The address of your copy of the repository, which is put in front of each runbook_url.
  repositoryUrl: ""

# The Grafana dashboard, as a ConfigMap with the label that Grafana's sidecar looks for.
dashboard:
  enabled: false
  # If empty, the release's namespace is used.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}

serviceAccount:
  create: true
  # If empty, the release's full name is used.
  name: ""
  annotations: {}
rbac:
  create: true

nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""
commonLabels: {}
podLabels: {}
podAnnotations: {}

extraEnv: []
# More of the node's directories, each as {name, hostPath}. They are mounted read-only under /host.
extraHostVolumes: []
extraVolumes: []
extraVolumeMounts: []
