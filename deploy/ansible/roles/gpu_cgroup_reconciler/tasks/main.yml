---
# A daemon-reload takes the GPUs from every unprotected container. So no task may give systemd_service `enabled`,
# `masked` or `daemon_reload`, each of which reloads. Only the product's `service` script reloads, when that is harmless.

- name: Check the variables
  ansible.builtin.assert:
    that: item.holds
    fail_msg: "{{ item.rule }}"
    quiet: true
  loop:
    - holds: "{{ gpu_cgroup_reconciler_package == '' or __gpu_cgroup_reconciler_name is search('[.](deb|rpm|tar[.]gz)$') }}"
      rule: gpu_cgroup_reconciler_package must name a .deb, .rpm or .tar.gz file.
    - holds: "{{ gpu_cgroup_reconciler_sha256 is match('([0-9a-fA-F]{64})?$') }}"
      rule: gpu_cgroup_reconciler_sha256 must be 64 hexadecimal digits, as in SHA256SUMS.
    - holds: "{{ gpu_cgroup_reconciler_config is mapping and 'dry_run' not in gpu_cgroup_reconciler_config }}"
      rule: gpu_cgroup_reconciler_config must be a dictionary without dry_run. Set gpu_cgroup_reconciler_mode for that.
  loop_control:
    label: "{{ item.rule.split()[0] }}"

- name: Look at the node
  ansible.builtin.import_tasks: look.yml

- name: Check that the role can manage this node
  ansible.builtin.assert:
    that: item.word not in __gpu_cgroup_reconciler_node
    fail_msg: "{{ item.problem }}"
    quiet: true
  loop:
    - word: no-systemd
      problem: systemd does not run on this node, and the service needs it.
    - word: first-release
      problem: This node has 0.1.0, whose replacement can reload systemd. Follow docs/install.md#upgrade by hand.
    - word: foreign-unit
      problem: /etc/systemd/system/{{ __gpu_cgroup_reconciler_unit }} runs another installation. Remove that first.
  loop_control:
    label: "{{ item.word }}"

- name: Install, configure or upgrade
  ansible.builtin.include_tasks: present.yml
  when: gpu_cgroup_reconciler_state != 'absent'

- name: Remove
  ansible.builtin.include_tasks: absent.yml
  when: gpu_cgroup_reconciler_state == 'absent'
