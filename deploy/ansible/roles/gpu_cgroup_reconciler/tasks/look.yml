---
- name: Read the state of the installation and the service  # noqa: command-instead-of-module
  ansible.builtin.shell: |
    unit={{ __gpu_cgroup_reconciler_unit }}
    [ -d /run/systemd/system ] || echo no-systemd
    [ ! -e /usr/lib/gpu-cgroup-reconciler/pyvenv.cfg ] || echo first-release
    [ ! -e /usr/lib/gpu-cgroup-reconciler/bin/reconciler ] || echo package
    [ ! -e /opt/gpu-cgroup-reconciler/bin/reconciler ] || echo tarball
    [ ! -f /etc/systemd/system/$unit ] ||
        grep -q -e =/usr/bin/reconciler -e =/opt/gpu-cgroup-reconciler/bin/ /etc/systemd/system/$unit ||
        echo foreign-unit
    systemctl --root=/ is-enabled $unit
    systemctl is-active $unit
    systemctl show --property=NeedDaemonReload $unit
    # An upgrade unlinks the program that the old daemon runs.
    [ "$(stat -L -c %h "/proc/$(systemctl show --value --property=MainPID $unit)/exe")" != 0 ] || echo replaced
    cmp -s {{ __gpu_cgroup_reconciler_toml }} {{ __gpu_cgroup_reconciler_cache }}/applied.toml || echo unapplied
  register: __gpu_cgroup_reconciler_look
  changed_when: false
  check_mode: false
