---
- name: Run reconciler status
  ansible.builtin.command: "{{ __gpu_cgroup_reconciler_program }} status --output json"
  register: __gpu_cgroup_reconciler_status
  changed_when: false
  failed_when: false  # It exits 1 for a container that has lost a GPU, which is no fault of the installation.
  check_mode: false
