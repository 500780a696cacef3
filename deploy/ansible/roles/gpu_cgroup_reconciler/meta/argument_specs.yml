---
argument_specs:
  main:
    short_description: Install, configure, upgrade or remove gpu-cgroup-reconciler
    options:
      gpu_cgroup_reconciler_state:
        description: Whether the node has the reconciler.
        choices: [present, absent]
        default: present
      gpu_cgroup_reconciler_package:
        description: A .deb, .rpm or .tar.gz, as a path on the controller or a URL. If empty, what is installed stays.
        default: ""
      gpu_cgroup_reconciler_sha256:
        description: The SHA-256 that the file must have. If empty, any file is accepted.
        default: ""
      gpu_cgroup_reconciler_mode:
        description: Whether the daemon only reports losses, or also repairs and prevents them.
        choices: [observe, repair]
        default: observe
      gpu_cgroup_reconciler_config:
        description: The keys of docs/configuration.md, except dry_run, which follows the mode.
        type: dict
        default: {}
      gpu_cgroup_reconciler_force_removal:
        description: Remove the reconciler even if a container needs it, or the daemon cannot tell.
        type: bool
        default: false
