---
# `removes` names a file that exists. It lets check mode report a command without running it.

- name: Write the tarball's unit
  ansible.builtin.command: "{{ __gpu_cgroup_reconciler_program }} install-unit --enable"
  when: __gpu_cgroup_reconciler_is_tarball
  register: __gpu_cgroup_reconciler_unit_written
  changed_when: >-
    'is up to date' not in __gpu_cgroup_reconciler_unit_written.stdout or 'enabled' not in __gpu_cgroup_reconciler_node

- name: Look at the node again
  ansible.builtin.import_tasks: look.yml

# With --root, systemctl only makes the link.
- name: Enable the service without a reload  # noqa: command-instead-of-module
  ansible.builtin.command:
    cmd: systemctl --root=/ enable {{ __gpu_cgroup_reconciler_unit }}
    removes: "{{ __gpu_cgroup_reconciler_program }}"
  when: "'enabled' not in __gpu_cgroup_reconciler_node"

- name: Record and protect the containers, and start this version
  ansible.builtin.command:
    cmd: "{{ __gpu_cgroup_reconciler_home }}/service start"
    removes: "{{ __gpu_cgroup_reconciler_program }}"
  when: >-
    'active' not in __gpu_cgroup_reconciler_node or 'replaced' in __gpu_cgroup_reconciler_node
    or __gpu_cgroup_reconciler_unit_written is changed or __gpu_cgroup_reconciler_history_moved is changed
  register: __gpu_cgroup_reconciler_started
  failed_when: >-
    __gpu_cgroup_reconciler_started.rc != 0
    or __gpu_cgroup_reconciler_started.stderr is search('was not (re)?started|did not start|was left as it is')

# Only the daemon's log tells of a valid config that it cannot use, such as one whose port is taken. The old file
# then comes back. applied.toml lets the next run finish one that was cut short.
- name: Make the daemon read its config
  ansible.builtin.shell:
    cmd: |
      config={{ __gpu_cgroup_reconciler_toml }}
      old={{ __gpu_cgroup_reconciler_configured.backup_file | default('') | quote }}
      since=$(date +%s.%6N)
      systemctl reload {{ __gpu_cgroup_reconciler_unit }} || exit
      journalctl --sync
      log=$(journalctl --unit={{ __gpu_cgroup_reconciler_unit }} --since=@$since --output=cat)
      case $log in *"the new config is refused"*)
          [ -z "$old" ] || mv "$old" $config
          echo "$log" >&2
          exit 1
      esac
      rm -f "$old"
      cp $config {{ __gpu_cgroup_reconciler_cache }}/applied.toml
    removes: "{{ __gpu_cgroup_reconciler_program }}"
  when: __gpu_cgroup_reconciler_configured | default({}) is changed or 'unapplied' in __gpu_cgroup_reconciler_node

- name: Tell of a unit that systemd has yet to load
  ansible.builtin.debug:
    msg: The service runs under its old unit. To load the new one, see docs/install.md#when-the-package-reloads-systemd.
  when:
    - "'NeedDaemonReload=yes' in __gpu_cgroup_reconciler_node"
    - __gpu_cgroup_reconciler_started is skipped or 'It was not reloaded' in __gpu_cgroup_reconciler_started.stderr | default('')
