---
- name: Check that the variables suit this node
  ansible.builtin.assert:
    that: item.holds
    fail_msg: "{{ item.rule }}"
    quiet: true
  loop:
    - holds: "{{ __gpu_cgroup_reconciler_is_installed or gpu_cgroup_reconciler_package != '' }}"
      rule: Nothing is installed, so set gpu_cgroup_reconciler_package.
    - holds: >-
        {{ not (__gpu_cgroup_reconciler_is_tarball and
                ('package' in __gpu_cgroup_reconciler_node or __gpu_cgroup_reconciler_name.endswith(('.deb', '.rpm')))) }}
      rule: A node cannot have both a package and the tarball. Remove the one that it has first.
    - holds: "{{ __gpu_cgroup_reconciler_node | select('match', 'masked') | list == [] }}"
      rule: The service is masked. To use it, run `systemctl unmask --no-reload gpu-cgroup-reconciler`.
  loop_control:
    label: "{{ item.rule }}"

- name: Make the directory for the role's files
  ansible.builtin.file:
    path: "{{ __gpu_cgroup_reconciler_cache }}"
    state: directory
    owner: root
    mode: "0700"
  register: __gpu_cgroup_reconciler_cache_made

# A package starts its daemon before the new config can be checked. And a node that should observe must stop
# repairing even if a later task fails.
- name: Turn repair off first
  ansible.builtin.lineinfile:
    path: "{{ __gpu_cgroup_reconciler_toml }}"
    regexp: ^\s*["']?dry_run["']?\s*=
    line: dry_run = true
    insertbefore: BOF
    create: true
    owner: root
    mode: "0644"
  when: __gpu_cgroup_reconciler_dry_run or not __gpu_cgroup_reconciler_is_installed
  register: __gpu_cgroup_reconciler_turned_off

- name: Tell the running daemon that repair is off
  ansible.builtin.systemd_service:
    name: "{{ __gpu_cgroup_reconciler_unit }}"
    state: reloaded
  when: __gpu_cgroup_reconciler_turned_off is changed and 'active' in __gpu_cgroup_reconciler_node
  failed_when: false  # The rest of the file may be broken. The tasks below replace it, and check the mode.

# This comes before the package, so that systemd loads it with the unit and needs no reload.
- name: Let a package's service write a moved history
  when: __gpu_cgroup_reconciler_history is match('\s*/') and not __gpu_cgroup_reconciler_is_tarball
  block:
    - name: Make the directory for the drop-in
      ansible.builtin.file:
        path: "{{ __gpu_cgroup_reconciler_drop_in | dirname }}"
        state: directory
        owner: root
        mode: "0755"

    - name: Write the drop-in
      ansible.builtin.template:
        src: history.conf.j2
        dest: "{{ __gpu_cgroup_reconciler_drop_in }}"
        owner: root
        mode: "0644"
      register: __gpu_cgroup_reconciler_history_moved

- name: Install or upgrade
  ansible.builtin.include_tasks: install.yml
  when: gpu_cgroup_reconciler_package != ''

- name: Configure and start
  block:
    # The template module's `validate` would skip check mode, and a config that has not changed.
    - name: Check the config with check-config
      ansible.builtin.shell:
        cmd: |
          draft=$(mktemp -t reconciler-XXXXXX.toml) && trap 'rm -f "$draft"' EXIT && cat >"$draft" &&
              {{ __gpu_cgroup_reconciler_program }} check-config --config "$draft"
        stdin: "{{ lookup('ansible.builtin.template', 'reconciler.toml.j2') }}"
      changed_when: false
      check_mode: false
      when: not __gpu_cgroup_reconciler_lacks_program

    - name: Write the config
      ansible.builtin.template:
        src: reconciler.toml.j2
        dest: "{{ __gpu_cgroup_reconciler_toml }}"
        owner: root
        mode: "0644"
        backup: true
      register: __gpu_cgroup_reconciler_configured
  always:
    # Also after a refused config, because an upgrade has taken the old daemon's files.
    - name: Bring the service up to date
      ansible.builtin.include_tasks: service.yml
      when: not __gpu_cgroup_reconciler_lacks_program

- name: Check that the daemon runs in the wanted mode
  ansible.builtin.include_tasks: verify.yml
  when: not ansible_check_mode
