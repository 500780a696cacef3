# For `promtool test rules`. Each alert is shown silent, firing and, where it can be, resolved.
rule_files:
  - ../../deploy/monitoring/alerts.yml
evaluation_interval: 1m

tests:
  - name: drift that lasts fires, and drift that is repaired does not
    interval: 1m
    input_series:
      - series: gpu_cgroup_container_missing_devices{instance="a",namespace="ml",pod="train-0",container="main"}
        values: 0 4 4 4 4 0
      - series: gpu_cgroup_container_missing_devices{instance="b",container="jupyter"}
        values: 0 1 1 1 1 stale
      - series: gpu_cgroup_container_missing_devices{instance="b",container="repaired"}
        values: 0 4 0 4 0 0
    alert_rule_test:
      - {alertname: GpuCgroupUnrepairedDrift, eval_time: 2m}
      - alertname: GpuCgroupUnrepairedDrift
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, namespace: ml, pod: train-0, container: main}
            exp_annotations:
              summary: A container has lost access to its GPUs, and has not been repaired.
              description: ml/train-0/main on a cannot open 4 of its devices.
              runbook_url: docs/runbook.md#unrepaired-drift
          - exp_labels: {severity: critical, instance: b, container: jupyter}
            exp_annotations:
              summary: A container has lost access to its GPUs, and has not been repaired.
              description: jupyter on b cannot open 1 of its devices.
              runbook_url: docs/runbook.md#unrepaired-drift
      - {alertname: GpuCgroupUnrepairedDrift, eval_time: 5m}

  - name: containers that stay at risk fire, and new ones that are soon protected do not
    interval: 1m
    input_series:
      - series: gpu_cgroup_containers_at_risk{instance="a"}
        values: 3x17 0
      - series: gpu_cgroup_containers_at_risk{instance="b"}
        values: 1 0 1 1 0 1x10 0x3
    alert_rule_test:
      - {alertname: GpuCgroupContainersAtRisk, eval_time: 14m}
      - alertname: GpuCgroupContainersAtRisk
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The next systemd reload or resource update would take GPUs from containers.
              description: 3 container(s) on a are not protected.
              runbook_url: docs/runbook.md#containers-at-risk
      - {alertname: GpuCgroupContainersAtRisk, eval_time: 18m}

  - name: a fight with pauses fires, and one burst does not
    interval: 1m
    input_series:
      - series: gpu_cgroup_containers_fighting{instance="a"}
        values: 0 1 0 0 1 0 0 1 0 0 1 0x10
      - series: gpu_cgroup_containers_fighting{instance="b"}
        values: 0 1 1 0x18
    alert_rule_test:
      - {alertname: GpuCgroupRepairFight, eval_time: 10m}
      - alertname: GpuCgroupRepairFight
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Another program keeps undoing the repairs.
              description: 1 container(s) on a lose their GPUs again after each repair.
              runbook_url: docs/runbook.md#repair-fight
      - {alertname: GpuCgroupRepairFight, eval_time: 17m}

  - name: excess access fires until the container is gone
    interval: 1m
    input_series:
      - series: gpu_cgroup_container_excess_devices{instance="a",namespace="ml",pod="greedy",container="main"}
        values: 3x11 stale
      - series: gpu_cgroup_container_excess_devices{instance="a",container="modest"}
        values: 0x12
    alert_rule_test:
      - {alertname: GpuCgroupExcessAccess, eval_time: 9m}
      - alertname: GpuCgroupExcessAccess
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, namespace: ml, pod: greedy, container: main}
            exp_annotations:
              summary: A container can open GPUs that it was not given.
              description: ml/greedy/main on a can open 3 device(s) that it was not given.
              runbook_url: docs/runbook.md#excess-access
      - {alertname: GpuCgroupExcessAccess, eval_time: 12m}

  - name: a source that stays down fires, and a Docker restart does not
    interval: 1m
    input_series:
      - series: gpu_cgroup_source_up{instance="a",source="checkpoint"}
        values: 0x11 1
      - series: gpu_cgroup_source_up{instance="a",source="docker"}
        values: 0 0 1x10
    alert_rule_test:
      - {alertname: GpuCgroupSourceDown, eval_time: 9m}
      - alertname: GpuCgroupSourceDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, source: checkpoint}
            exp_annotations:
              summary: The reconciler cannot read one of its data sources.
              description: Source checkpoint is down on a.
              runbook_url: docs/runbook.md#source-down
      - {alertname: GpuCgroupSourceDown, eval_time: 12m}

  - name: only the unknown state fires
    interval: 1m
    input_series:
      - series: gpu_cgroup_containers{instance="a",state="unknown"}
        values: 2x16 0
      - series: gpu_cgroup_containers{instance="a",state="ok"}
        values: 5x17
    alert_rule_test:
      - {alertname: GpuCgroupUnknownContainers, eval_time: 14m}
      - alertname: GpuCgroupUnknownContainers
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, state: unknown}
            exp_annotations:
              summary: The reconciler cannot check some containers, so it does not repair them.
              description: 2 container(s) on a are in an unknown state.
              runbook_url: docs/runbook.md#unknown-containers
      - {alertname: GpuCgroupUnknownContainers, eval_time: 17m}

  - name: a stall is judged by each node's own sweep interval
    interval: 1m
    input_series:
      - series: gpu_cgroup_last_sweep_timestamp_seconds{instance="stalled"}
        values: 0 60x6 480
      - series: gpu_cgroup_sweep_interval_seconds{instance="stalled"}
        values: 30x8
      - series: gpu_cgroup_last_sweep_timestamp_seconds{instance="healthy"}
        values: 0+60x8
      - series: gpu_cgroup_sweep_interval_seconds{instance="healthy"}
        values: 30x8
      - series: gpu_cgroup_last_sweep_timestamp_seconds{instance="slow-by-choice"}
        values: 0x8
      - series: gpu_cgroup_sweep_interval_seconds{instance="slow-by-choice"}
        values: 600x8
    alert_rule_test:
      - {alertname: GpuCgroupDaemonStalled, eval_time: 5m}
      - alertname: GpuCgroupDaemonStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: stalled}
            exp_annotations:
              summary: The reconciler has stopped checking containers.
              description: The last check of all containers on stalled ended 5m 0s ago.
              runbook_url: docs/runbook.md#stalled-daemon
      - {alertname: GpuCgroupDaemonStalled, eval_time: 8m}

  - name: a textfile that is no longer rewritten fires
    interval: 1m
    input_series:
      - series: gpu_cgroup_last_sweep_timestamp_seconds{instance="textfile"}
        values: 0x13
      - series: gpu_cgroup_last_sweep_timestamp_seconds{instance="slow-by-choice"}
        values: 0x13
      - series: gpu_cgroup_sweep_interval_seconds{instance="slow-by-choice"}
        values: 600x13
    alert_rule_test:
      - {alertname: GpuCgroupDaemonStalled, eval_time: 12m}
      - alertname: GpuCgroupDaemonStalled
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, instance: textfile}
            exp_annotations:
              summary: The reconciler has stopped checking containers.
              description: The last check of all containers on textfile ended 13m 0s ago.
              runbook_url: docs/runbook.md#stalled-daemon

  - name: a daemon that is down fires, and another job does not
    interval: 1m
    input_series:
      - series: up{job="gpu-cgroup-reconciler",instance="a"}
        values: 0x6 1
      - series: up{job="node",instance="a"}
        values: 0x7
    alert_rule_test:
      - {alertname: GpuCgroupDaemonDown, eval_time: 4m}
      - alertname: GpuCgroupDaemonDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: gpu-cgroup-reconciler, instance: a}
            exp_annotations:
              summary: The reconciler does not answer scrapes.
              description: Prometheus cannot scrape a.
              runbook_url: docs/runbook.md#stalled-daemon
      - {alertname: GpuCgroupDaemonDown, eval_time: 7m}

  - name: a process that stays fires once its GPUs are back, and a probe does not
    interval: 1m
    input_series:
      - series: gpu_cgroup_container_processes_needing_restart{instance="a",namespace="ml",pod="train-0",container="main"}
        values: 2x9 0
      - series: gpu_cgroup_container_missing_devices{instance="a",namespace="ml",pod="train-0",container="main"}
        values: 4x2 0x7
      - series: gpu_cgroup_container_processes_needing_restart{instance="a",container="probed"}
        values: 0x6 1 1 0 0
    alert_rule_test:
      - {alertname: GpuCgroupProcessesNeedRestart, eval_time: 7m}
      - alertname: GpuCgroupProcessesNeedRestart
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, namespace: ml, pod: train-0, container: main}
            exp_annotations:
              summary: Processes that could not open their GPUs are still running.
              description: 2 process(es) in ml/train-0/main on a were hurt by an outage, and may be running on the CPU.
              runbook_url: docs/runbook.md#find-the-processes-to-restart
      - {alertname: GpuCgroupProcessesNeedRestart, eval_time: 10m}

  - name: a long outage fires for 15 minutes, and 64 short ones after an old long one do not
    interval: 1m
    input_series:
      - series: gpu_cgroup_outage_duration_seconds_count{instance="long"}
        values: 3x19 5x20
      - series: gpu_cgroup_outage_duration_seconds_bucket{instance="long",le="5.0"}
        values: 3x40
      - series: process_start_time_seconds{instance="long"}
        values: -9000x40
      - series: gpu_cgroup_outage_duration_seconds_count{instance="relabelled"}
        values: 0x19 1x20
      - series: gpu_cgroup_outage_duration_seconds_bucket{instance="relabelled",le="5"}
        values: 0x40
      - series: process_start_time_seconds{instance="relabelled"}
        values: -9000x40
      - series: gpu_cgroup_outage_duration_seconds_count{instance="routine"}
        values: 1x19 65x20
      - series: gpu_cgroup_outage_duration_seconds_bucket{instance="routine",le="5.0"}
        values: 0x19 64x20
      - series: process_start_time_seconds{instance="routine"}
        values: -9000x40
      - series: gpu_cgroup_outage_duration_seconds_bucket{instance="routine",le="0.5"}
        values: 0x19 60x20
    alert_rule_test:
      - {alertname: GpuCgroupLongOutage, eval_time: 19m}
      - alertname: GpuCgroupLongOutage
        eval_time: 20m
        exp_alerts: &long
          - exp_labels: {severity: warning, instance: long}
            exp_annotations:
              summary: A container was without its GPUs for more than 5 seconds.
              description: 2 such outage(s) on long ended in the last 15 minutes.
              runbook_url: docs/runbook.md#see-what-happened
          - exp_labels: {severity: warning, instance: relabelled}
            exp_annotations:
              summary: A container was without its GPUs for more than 5 seconds.
              description: 1 such outage(s) on relabelled ended in the last 15 minutes.
              runbook_url: docs/runbook.md#see-what-happened
      - {alertname: GpuCgroupLongOutage, eval_time: 34m, exp_alerts: *long}
      - {alertname: GpuCgroupLongOutage, eval_time: 35m}

  - name: a long outage that the daemon's start ends fires, and a restart alone does not
    interval: 1m
    input_series:
      - series: gpu_cgroup_outage_duration_seconds_count{instance="same-count"}
        values: 1x40
      - series: gpu_cgroup_outage_duration_seconds_bucket{instance="same-count",le="5.0"}
        values: 0x40
      - series: process_start_time_seconds{instance="same-count"}
        values: -9000x19 1200x20
      - series: gpu_cgroup_outage_duration_seconds_count{instance="new"}
        values: _x20 1x20
      - series: gpu_cgroup_outage_duration_seconds_bucket{instance="new",le="5.0"}
        values: _x20 0x20
      - series: process_start_time_seconds{instance="new"}
        values: _x20 1200x20
      - series: gpu_cgroup_outage_duration_seconds_count{instance="restarted"}
        values: 9x19 64x20
      - series: gpu_cgroup_outage_duration_seconds_bucket{instance="restarted",le="5.0"}
        values: 2x19 64x20
      - series: process_start_time_seconds{instance="restarted"}
        values: -9000x19 1200x20
    alert_rule_test:
      - {alertname: GpuCgroupLongOutage, eval_time: 19m}
      - alertname: GpuCgroupLongOutage
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: same-count}
            exp_annotations:
              summary: A container was without its GPUs for more than 5 seconds.
              description: 1 such outage(s) on same-count ended in the last 15 minutes.
              runbook_url: docs/runbook.md#see-what-happened
          - exp_labels: {severity: warning, instance: new}
            exp_annotations:
              summary: A container was without its GPUs for more than 5 seconds.
              description: 1 such outage(s) on new ended in the last 15 minutes.
              runbook_url: docs/runbook.md#see-what-happened
      - {alertname: GpuCgroupLongOutage, eval_time: 35m}

  - name: incidents that keep coming fire, also across a restart, and bursts of any size do not
    interval: 5m
    input_series:
      - series: gpu_cgroup_incidents_total{instance="a",trigger="runtime-update"}
        values: 0+1x8 8x8
      - series: gpu_cgroup_incidents_total{instance="a",trigger="daemon-reload"}
        values: 0 64 640x14
      - series: gpu_cgroup_incidents_total{instance="half-hourly",trigger="daemon-reload"}
        values: 0 64x5 128x5 192x3
      - series: gpu_cgroup_incidents_total{instance="restarted",trigger="unknown"}
        values: 50 51 52 53 54 1 2 3 4x8
      - series: gpu_cgroup_incidents_total{instance="quiet-restart",trigger="unknown"}
        values: 0 1 1 2 2 3 3 0x9
    alert_rule_test:
      - {alertname: GpuCgroupRepeatedIncidents, eval_time: 39m}
      - alertname: GpuCgroupRepeatedIncidents
        eval_time: 41m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, trigger: runtime-update}
            exp_annotations:
              summary: Containers on one node keep losing their GPUs.
              description: a had incidents with the trigger runtime-update in 4 ten-minute periods of the last hour.
              runbook_url: docs/runbook.md#find-the-cause
          - exp_labels: {severity: warning, instance: restarted, trigger: unknown}
            exp_annotations:
              summary: Containers on one node keep losing their GPUs.
              description: restarted had incidents with the trigger unknown in 4 ten-minute periods of the last hour.
              runbook_url: docs/runbook.md#find-the-cause
      - {alertname: GpuCgroupRepeatedIncidents, eval_time: 71m}

  - name: dropped incidents fire for an hour, and a restart does not
    interval: 5m
    input_series:
      - series: gpu_cgroup_incidents_dropped_total{instance="a"}
        values: 0 0 3x14
      - series: gpu_cgroup_incidents_dropped_total{instance="restarted"}
        values: 7 7 0x14
    alert_rule_test:
      - {alertname: GpuCgroupIncidentsDropped, eval_time: 9m}
      - alertname: GpuCgroupIncidentsDropped
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The history is missing incidents, because it could not be written.
              description: a dropped incidents in the last hour. Repairs are not affected.
              runbook_url: docs/runbook.md#when-the-history-cannot-be-written
      - {alertname: GpuCgroupIncidentsDropped, eval_time: 70m}

  - name: a textfile check that keeps failing fires, and one failure does not
    interval: 1m
    input_series:
      - series: gpu_cgroup_check_error{instance="a"}
        values: 1x6 0
      - series: gpu_cgroup_check_error{instance="b"}
        values: 0x4 1 0 0
    alert_rule_test:
      - {alertname: GpuCgroupCheckError, eval_time: 4m}
      - alertname: GpuCgroupCheckError
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The check that writes the node_exporter textfile fails to run.
              description: Nothing checks the containers on a.
              runbook_url: docs/monitoring.md#when-the-check-cannot-run
      - {alertname: GpuCgroupCheckError, eval_time: 7m}

  - name: a GPU that never worked fires, unless the drift alert covers it or nothing was promised
    interval: 1m
    input_series:
      - series: gpu_cgroup_container_findings{instance="a",container="job",code="no-cgroups"}
        values: 1x8
      - series: gpu_cgroup_container_findings{instance="a",container="rootless",code="parent-denies"}
        values: 1x8
      - series: gpu_cgroup_container_findings{instance="a",container="old",code="stale-container-node"}
        values: 1x8
      - series: gpu_cgroup_container_missing_devices{instance="a",container="old"}
        values: 1x8
    alert_rule_test:
      - {alertname: GpuCgroupUnusableGpu, eval_time: 4m}
      - alertname: GpuCgroupUnusableGpu
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, container: job, code: no-cgroups}
            exp_annotations:
              summary: A container was started with a GPU that it cannot use.
              description: job on a has the finding no-cgroups.
              runbook_url: docs/runbook.md#faults-with-the-same-symptoms

  - name: a stale node on the host and a shared GPU fire once they have lasted
    interval: 1m
    input_series:
      - series: gpu_cgroup_findings{instance="a",code="stale-host-node"}
        values: 1x8
      - series: gpu_cgroup_findings{instance="b",code="stale-host-node"}
        values: 1 1 0x6
      - series: gpu_cgroup_container_findings{instance="a",namespace="ml",pod="train-0",container="main",code="gpu-shared"}
        values: 1x8
    alert_rule_test:
      - {alertname: GpuCgroupStaleHostNode, eval_time: 4m}
      - {alertname: GpuCgroupSharedGpu, eval_time: 4m}
      - alertname: GpuCgroupStaleHostNode
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, code: stale-host-node}
            exp_annotations:
              summary: New containers get a device node that leads to no driver.
              description: A device node on a has an old major number.
              runbook_url: docs/runbook.md#faults-with-the-same-symptoms
      - alertname: GpuCgroupSharedGpu
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, namespace: ml, pod: train-0, container: main, code: gpu-shared}
            exp_annotations:
              summary: Two pods hold a GPU that should be exclusive.
              description: ml/train-0/main on a shares its GPU with another pod.
              runbook_url: docs/runbook.md#findings
