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
              summary: A container has lost GPU devices and has not got them back.
              description: ml/train-0/main on a cannot open 4 of its devices.
              runbook_url: docs/runbook.md#unrepaired-drift
          - exp_labels: {severity: critical, instance: b, container: jupyter}
            exp_annotations:
              summary: A container has lost GPU devices and has not got them back.
              description: jupyter on b cannot open 1 of its devices.
              runbook_url: docs/runbook.md#unrepaired-drift
      - {alertname: GpuCgroupUnrepairedDrift, eval_time: 5m}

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
              summary: Something keeps undoing the repairs.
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
              description: ml/greedy/main on a can open 3 device(s) beyond its own.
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
              summary: The reconciler cannot read one of its sources.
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
              summary: Some containers cannot be judged, so they are not repaired.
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
              summary: The reconciler has stopped sweeping.
              description: The last full pass on stalled ended 5m 0s ago.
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
              summary: The reconciler has stopped sweeping.
              description: The last full pass on textfile ended 13m 0s ago.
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
