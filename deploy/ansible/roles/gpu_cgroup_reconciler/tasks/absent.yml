---
- name: Check that no container needs the reconciler
  when: __gpu_cgroup_reconciler_is_installed and not gpu_cgroup_reconciler_force_removal | bool
  block:
    - name: Ask the daemon
      ansible.builtin.import_tasks: status.yml

    - name: Check the daemon's answer
      ansible.builtin.assert:
        that:
          - __gpu_cgroup_reconciler_status.rc == 0
          - __gpu_cgroup_reconciler_report.totals.needing_reconciler == 0
          - __gpu_cgroup_reconciler_report.totals.not_assessed == 0
        fail_msg: >-
          A container still needs the reconciler, or the daemon cannot tell: see `reconciler status`. To remove it
          anyway, set gpu_cgroup_reconciler_force_removal. {{ __gpu_cgroup_reconciler_status.stderr }}
        quiet: true

- name: Remove the package
  ansible.builtin.package:
    name: gpu-cgroup-reconciler
    state: absent
  when: "'package' in __gpu_cgroup_reconciler_node"

- name: Remove the tarball
  when: "'tarball' in __gpu_cgroup_reconciler_node"
  block:
    - name: Stop the service
      ansible.builtin.command: "{{ __gpu_cgroup_reconciler_home }}/service stop"
      changed_when: true

    # Deleting the first of these disables the service without a reload.
    - name: Delete the tarball's files
      ansible.builtin.file:
        path: "{{ item }}"
        state: absent
      loop:
        - /etc/systemd/system/multi-user.target.wants/{{ __gpu_cgroup_reconciler_unit }}
        - /etc/systemd/system/{{ __gpu_cgroup_reconciler_unit }}
        - /usr/local/bin/reconciler
        - /opt/gpu-cgroup-reconciler
      diff: false

- name: Delete the role's files
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop:
    - "{{ __gpu_cgroup_reconciler_drop_in }}"
    - "{{ __gpu_cgroup_reconciler_cache }}"
