---
- name: Ask the daemon
  ansible.builtin.import_tasks: status.yml

- name: Check the daemon's answer
  ansible.builtin.assert:
    that:
      - __gpu_cgroup_reconciler_report.daemon.dry_run | default(none) == __gpu_cgroup_reconciler_dry_run
      # Root gets the full report only through the socket in the history's directory.
      - __gpu_cgroup_reconciler_report.detail == 'full'
    fail_msg: >-
      The daemon does not run in the mode {{ gpu_cgroup_reconciler_mode }}, or cannot write its history. See
      `reconciler status` and `systemctl cat gpu-cgroup-reconciler`. A moved history needs a reload of systemd:
      docs/install.md#when-the-package-reloads-systemd. {{ __gpu_cgroup_reconciler_status.stderr }}
    quiet: true
