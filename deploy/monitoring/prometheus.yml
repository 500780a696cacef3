# A whole config for a Prometheus on the GPU node itself. For a fleet, copy the job and list your nodes.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files:
  - alerts.yml

scrape_configs:
  # GpuCgroupDaemonDown and the dashboard select on this job name.
  - job_name: gpu-cgroup-reconciler
    # namespace, pod and container name the GPU workload, and must outrank the target's labels.
    honor_labels: true
    # For a daemon with [http] in its config: see docs/security.md#the-port.
    #authorization: {credentials_file: /etc/prometheus/gpu-cgroup-reconciler.token}
    #scheme: https
    #tls_config: {ca_file: /etc/prometheus/gpu-cgroup-reconciler-ca.crt}
    static_configs:
      - targets: ["127.0.0.1:19195"]
