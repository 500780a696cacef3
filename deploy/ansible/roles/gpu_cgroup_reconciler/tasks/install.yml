---
- name: Copy the file from the controller
  ansible.builtin.copy:
    src: "{{ gpu_cgroup_reconciler_package }}"
    dest: "{{ __gpu_cgroup_reconciler_file }}"
    owner: root
    mode: "0600"
  when: not __gpu_cgroup_reconciler_is_url
  diff: false
  register: __gpu_cgroup_reconciler_copied

- name: Download the file
  ansible.builtin.get_url:
    url: "{{ gpu_cgroup_reconciler_package }}"
    dest: "{{ __gpu_cgroup_reconciler_file }}"
    checksum: "{{ 'sha256:' ~ gpu_cgroup_reconciler_sha256 if gpu_cgroup_reconciler_sha256 else omit }}"
    owner: root
    mode: "0600"
  when:
    - __gpu_cgroup_reconciler_is_url
    - not (ansible_check_mode and __gpu_cgroup_reconciler_cache_made is changed)
  register: __gpu_cgroup_reconciler_downloaded

- name: Install the file
  when: not (ansible_check_mode and __gpu_cgroup_reconciler_is_new_file)
  block:
    - name: Read the file's checksum
      ansible.builtin.stat:
        path: "{{ __gpu_cgroup_reconciler_file }}"
        checksum_algorithm: sha256
      register: __gpu_cgroup_reconciler_stat

    - name: Check the checksum
      ansible.builtin.assert:
        that: gpu_cgroup_reconciler_sha256 | lower in ['', __gpu_cgroup_reconciler_stat.stat.checksum]
        fail_msg: >-
          {{ __gpu_cgroup_reconciler_name }} has the SHA-256 {{ __gpu_cgroup_reconciler_stat.stat.checksum }}, which is
          not gpu_cgroup_reconciler_sha256. Correct the file or the variable.
        quiet: true

    - name: Install the .deb
      ansible.builtin.apt:
        deb: "{{ __gpu_cgroup_reconciler_file }}"
        dpkg_options: force-confold
      when: __gpu_cgroup_reconciler_name.endswith('.deb')

    - name: Install the .rpm
      ansible.builtin.dnf:
        name: "{{ __gpu_cgroup_reconciler_file }}"
        disable_gpg_check: true  # The packages are not signed.
        disablerepo: "*"  # Another package in the transaction could reload systemd.
      when: __gpu_cgroup_reconciler_name.endswith('.rpm')

    # Unpacking over the old version would leave files of both.
    - name: Replace the tarball's directory
      ansible.builtin.shell:
        cmd: |
          set -e
          home={{ __gpu_cgroup_reconciler_home }}
          rm -rf $home.new $home.old
          mkdir -p -m 0755 $home.new
          tar -xpf {{ __gpu_cgroup_reconciler_file | quote }} -C $home.new --strip-components=1 --no-same-owner
          # This stops at a tarball for another architecture, and at one that is too old for this role.
          $home.new/bin/reconciler install-unit --enable --help >/dev/null
          touch $home.new/.sha256-{{ __gpu_cgroup_reconciler_stat.stat.checksum }}
          ln -sfn $home/bin/reconciler /usr/local/bin/reconciler
          [ ! -e $home ] || mv $home $home.old
          mv $home.new $home
          rm -rf $home.old
        creates: "{{ __gpu_cgroup_reconciler_home }}/.sha256-{{ __gpu_cgroup_reconciler_stat.stat.checksum }}"
      when: __gpu_cgroup_reconciler_is_tarball

    - name: Delete the files of earlier versions
      ansible.builtin.command:
        argv: [find, "{{ __gpu_cgroup_reconciler_cache }}", -type, f, "!", -name, applied.toml,
               "!", -samefile, "{{ __gpu_cgroup_reconciler_file }}", -delete]
      when: __gpu_cgroup_reconciler_is_new_file
      changed_when: true
