---
__gpu_cgroup_reconciler_unit: gpu-cgroup-reconciler.service
__gpu_cgroup_reconciler_toml: /etc/gpu-cgroup-reconciler/reconciler.toml
__gpu_cgroup_reconciler_cache: /var/cache/gpu-cgroup-reconciler
__gpu_cgroup_reconciler_drop_in: /etc/systemd/system/gpu-cgroup-reconciler.service.d/history.conf

__gpu_cgroup_reconciler_is_url: "{{ '://' in gpu_cgroup_reconciler_package }}"
__gpu_cgroup_reconciler_name: >-
  {{ (gpu_cgroup_reconciler_package | urlsplit('path') if __gpu_cgroup_reconciler_is_url
      else gpu_cgroup_reconciler_package) | basename }}
__gpu_cgroup_reconciler_file: "{{ __gpu_cgroup_reconciler_cache }}/{{ __gpu_cgroup_reconciler_name }}"
__gpu_cgroup_reconciler_dry_run: "{{ gpu_cgroup_reconciler_mode != 'repair' }}"
__gpu_cgroup_reconciler_history: "{{ gpu_cgroup_reconciler_config.paths.history | default('') }}"

# The words that tasks/look.yml last printed.
__gpu_cgroup_reconciler_node: "{{ __gpu_cgroup_reconciler_look.stdout_lines }}"
__gpu_cgroup_reconciler_is_installed: >-
  {{ 'package' in __gpu_cgroup_reconciler_node or 'tarball' in __gpu_cgroup_reconciler_node }}
__gpu_cgroup_reconciler_is_tarball: >-
  {{ 'tarball' in __gpu_cgroup_reconciler_node or __gpu_cgroup_reconciler_name.endswith('.tar.gz') }}
__gpu_cgroup_reconciler_home: "{{ '/opt' if __gpu_cgroup_reconciler_is_tarball else '/usr/lib' }}/gpu-cgroup-reconciler"
__gpu_cgroup_reconciler_program: "{{ __gpu_cgroup_reconciler_home }}/bin/reconciler"

__gpu_cgroup_reconciler_is_new_file: >-
  {{ gpu_cgroup_reconciler_package != '' and [__gpu_cgroup_reconciler_cache_made, __gpu_cgroup_reconciler_copied,
     __gpu_cgroup_reconciler_downloaded] | select('changed') | list != [] }}
# Check mode installs nothing, so the tasks that run the new program are left out.
__gpu_cgroup_reconciler_lacks_program: >-
  {{ ansible_check_mode and (not __gpu_cgroup_reconciler_is_installed or __gpu_cgroup_reconciler_is_new_file) }}
__gpu_cgroup_reconciler_report: "{{ __gpu_cgroup_reconciler_status.stdout | default('{}', true) | from_json }}"
