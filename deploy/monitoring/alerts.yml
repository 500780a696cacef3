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
          summary: A container has lost access to its GPUs, and has not been repaired.
          description: >-
            {{ with $labels.pod }}{{ $labels.namespace }}/{{ . }}/{{ end }}{{ $labels.container }}
            on {{ $labels.instance }} cannot open {{ $value }} of its devices.
          runbook_url: docs/runbook.md#unrepaired-drift

      - alert: GpuCgroupUnusableGpu
        # No rewrite is to blame for these, so no repair helps.
        expr: >-
          gpu_cgroup_container_findings{code=~"allocation-not-given|hook-never-ran|no-cgroups|stale-container-node|toolkit-refused"}
          unless ignoring (code) gpu_cgroup_container_missing_devices > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A container was started with a GPU that it cannot use.
          description: >-
            {{ with $labels.pod }}{{ $labels.namespace }}/{{ . }}/{{ end }}{{ $labels.container }}
            on {{ $labels.instance }} has the finding {{ $labels.code }}.
          runbook_url: docs/runbook.md#faults-with-the-same-symptoms

      - alert: GpuCgroupStaleHostNode
        expr: gpu_cgroup_findings{code="stale-host-node"} > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: New containers get a device node that leads to no driver.
          description: A device node on {{ $labels.instance }} has an old major number.
          runbook_url: docs/runbook.md#faults-with-the-same-symptoms

      - alert: GpuCgroupSharedGpu
        expr: gpu_cgroup_container_findings{code="gpu-shared"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Two pods hold a GPU that should be exclusive.
          description: >-
            {{ $labels.namespace }}/{{ $labels.pod }}/{{ $labels.container }}
            on {{ $labels.instance }} shares its GPU with another pod.
          runbook_url: docs/runbook.md#findings

      - alert: GpuCgroupContainersAtRisk
        # A new container is at risk until the daemon has protected it.
        expr: gpu_cgroup_containers_at_risk > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The next systemd reload or resource update would take GPUs from containers.
          description: "{{ $value }} container(s) on {{ $labels.instance }} are not protected."
          runbook_url: docs/runbook.md#containers-at-risk

      - alert: GpuCgroupRepairFight
        # The gauge can drop to 0 between rounds of back-off, so use its maximum over five minutes.
        expr: max_over_time(gpu_cgroup_containers_fighting[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Another program keeps undoing the repairs.
          description: "{{ $value }} container(s) on {{ $labels.instance }} lose their GPUs again after each repair."
          runbook_url: docs/runbook.md#repair-fight

      - alert: GpuCgroupProcessesNeedRestart
        # A restart is no use while the devices are still missing. The wait lets probes and short jobs end.
        expr: >-
          gpu_cgroup_container_processes_needing_restart > 0
          unless gpu_cgroup_container_missing_devices > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Processes that could not open their GPUs are still running.
          description: >-
            {{ $value }} process(es) in
            {{ with $labels.pod }}{{ $labels.namespace }}/{{ . }}/{{ end }}{{ $labels.container }}
            on {{ $labels.instance }} were hurt by an outage, and may be running on the CPU.
          runbook_url: docs/runbook.md#find-the-processes-to-restart

      - alert: GpuCgroupLongOutage
        # The count of outages over 5 s, minus that count 15 minutes ago (0 if the daemon started since then).
        # increase() would miss an outage that the daemon's start ended, and would take a burst of short ones
        # for a long one, because it extrapolates each series differently.
        expr: >-
          gpu_cgroup_outage_duration_seconds_count
          - ignoring (le) gpu_cgroup_outage_duration_seconds_bucket{le=~"5|5.0"}
          - (
          0 * (time() - process_start_time_seconds < 900)
          or gpu_cgroup_outage_duration_seconds_count offset 15m
          - ignoring (le) gpu_cgroup_outage_duration_seconds_bucket{le=~"5|5.0"} offset 15m
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: A container was without its GPUs for more than 5 seconds.
          description: "{{ $value }} such outage(s) on {{ $labels.instance }} ended in the last 15 minutes."
          runbook_url: docs/runbook.md#see-what-happened

      - alert: GpuCgroupRepeatedIncidents
        # One reload is an incident for each container, so count the ten-minute periods that had any.
        # A counter that has fallen, and is not zero, has counted some since a restart.
        expr: >-
          count_over_time(
          (gpu_cgroup_incidents_total != gpu_cgroup_incidents_total offset 10m > 0)[1h:10m]
          ) >= 4
        labels:
          severity: warning
        annotations:
          summary: Containers on one node keep losing their GPUs.
          description: >-
            {{ $labels.instance }} had incidents with the trigger {{ $labels.trigger }}
            in {{ $value }} ten-minute periods of the last hour.
          runbook_url: docs/runbook.md#find-the-cause

      - alert: GpuCgroupIncidentsDropped
        expr: increase(gpu_cgroup_incidents_dropped_total[1h]) > 0
        labels:
          severity: warning
        annotations:
          summary: The history is missing incidents, because it could not be written.
          description: "{{ $labels.instance }} dropped incidents in the last hour. Repairs are not affected."
          runbook_url: docs/runbook.md#when-the-history-cannot-be-written

      - alert: GpuCgroupExcessAccess
        expr: gpu_cgroup_container_excess_devices > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A container can open GPUs that it was not given.
          description: >-
            {{ with $labels.pod }}{{ $labels.namespace }}/{{ . }}/{{ end }}{{ $labels.container }}
            on {{ $labels.instance }} can open {{ $value }} device(s) that it was not given.
          runbook_url: docs/runbook.md#excess-access

      - alert: GpuCgroupSourceDown
        expr: gpu_cgroup_source_up == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The reconciler cannot read one of its data sources.
          description: Source {{ $labels.source }} is down on {{ $labels.instance }}.
          runbook_url: docs/runbook.md#source-down

      - alert: GpuCgroupUnknownContainers
        expr: gpu_cgroup_containers{state="unknown"} > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The reconciler cannot check some containers, so it does not repair them.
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
          summary: The reconciler has stopped checking containers.
          description: The last check of all containers on {{ $labels.instance }} ended {{ $value | humanizeDuration }} ago.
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

      - alert: GpuCgroupCheckError
        # After a failed check the textfile has no other series, so no other rule can fire for its node.
        expr: gpu_cgroup_check_error == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The check that writes the node_exporter textfile fails to run.
          description: Nothing checks the containers on {{ $labels.instance }}.
          runbook_url: docs/monitoring.md#when-the-check-cannot-run
