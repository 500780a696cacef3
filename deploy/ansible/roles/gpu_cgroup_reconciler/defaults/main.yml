---
# meta/argument_specs.yml describes these.
gpu_cgroup_reconciler_state: present
gpu_cgroup_reconciler_package: ""
gpu_cgroup_reconciler_sha256: ""
gpu_cgroup_reconciler_mode: observe
gpu_cgroup_reconciler_config: {}
gpu_cgroup_reconciler_force_removal: false
