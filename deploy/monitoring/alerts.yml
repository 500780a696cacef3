# runbook_url is relative to the repository; docs/monitoring.md shows how to point it at your copy.
groups:
  - name: gpu-cgroup-reconciler
    rules:
      - alert: GpuCgroupUnrepairedDrift
        expr: gpu_cgroup_container_missing_devices > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A container has lost GPU devices and has not got them back.
          description: >-
            {{ with $labels.pod }}{{ $labels.namespace }}/{{ . }}/{{ end }}{{ $labels.container }}
            on {{ $labels.instance }} cannot open {{ $value }} of its devices.
          runbook_url: docs/runbook.md#unrepaired-drift

      - alert: GpuCgroupRepairFight
        # A fight pauses for each cool-down, so look across the gaps.
        expr: max_over_time(gpu_cgroup_containers_fighting[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Something keeps undoing the repairs.
          description: "{{ $value }} container(s) on {{ $labels.instance }} lose their GPUs again after each repair."
          runbook_url: docs/runbook.md#repair-fight

      - alert: GpuCgroupExcessAccess
        expr: gpu_cgroup_container_excess_devices > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A container can open GPUs that it was not given.
          description: >-
            {{ with $labels.pod }}{{ $labels.namespace }}/{{ . }}/{{ end }}{{ $labels.container }}
            on {{ $labels.instance }} can open {{ $value }} device(s) beyond its own.
          runbook_url: docs/runbook.md#excess-access

      - alert: GpuCgroupSourceDown
        expr: gpu_cgroup_source_up == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The reconciler cannot read one of its sources.
          description: Source {{ $labels.source }} is down on {{ $labels.instance }}.
          runbook_url: docs/runbook.md#source-down

      - alert: GpuCgroupUnknownContainers
        expr: gpu_cgroup_containers{state="unknown"} > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Some containers cannot be judged, so they are not repaired.
          description: "{{ $value }} container(s) on {{ $labels.instance }} are in an unknown state."
          runbook_url: docs/runbook.md#unknown-containers

      - alert: GpuCgroupDaemonStalled
        # The extra minute allows for the age of the scrape. A textfile has no interval, and gets ten minutes.
        expr: >-
          time() - gpu_cgroup_last_sweep_timestamp_seconds > 3 * gpu_cgroup_sweep_interval_seconds + 60
          or time() - gpu_cgroup_last_sweep_timestamp_seconds > 600 unless gpu_cgroup_sweep_interval_seconds
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The reconciler has stopped sweeping.
          description: The last full pass on {{ $labels.instance }} ended {{ $value | humanizeDuration }} ago.
          runbook_url: docs/runbook.md#stalled-daemon

      - alert: GpuCgroupDaemonDown
        expr: up{job="gpu-cgroup-reconciler"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The reconciler does not answer scrapes.
          description: Prometheus cannot scrape {{ $labels.instance }}.
          runbook_url: docs/runbook.md#stalled-daemon
