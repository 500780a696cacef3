# Paths are relative to the directory that assemble.py fills.
name: gpu-cgroup-reconciler
arch: ${ARCH}
version: ${VERSION}
version_schema: none
release: ${RELEASE}
section: admin
maintainer: gpu-cgroup-reconciler maintainers
description: |
  Gives running containers their NVIDIA GPUs back
  Repairs the device cgroup of a container that lost its GPUs to systemctl
  daemon-reload or a resource update, without restarting it.

contents:
  - src: home
    dst: /usr/lib/gpu-cgroup-reconciler
    type: tree
  - src: doc
    dst: /usr/share/doc/gpu-cgroup-reconciler
    type: tree
  - src: scripts/launcher
    dst: /usr/bin/reconciler
    file_info: {mode: 0755}
  - src: gpu-cgroup-reconciler.service
    dst: /usr/lib/systemd/system/gpu-cgroup-reconciler.service
    file_info: {mode: 0644}
  - dst: /etc/gpu-cgroup-reconciler
    type: dir
    file_info: {mode: 0755}
  - src: reconciler.toml
    dst: /etc/gpu-cgroup-reconciler/reconciler.toml
    type: config|noreplace
    file_info: {mode: 0644}

scripts:
  postinstall: scripts/postinstall
  preremove: scripts/preremove

# procps and util-linux hold the `kill` of the unit's ExecReload.
overrides:
  deb:
    depends:
      - python3.14 | python3.13 | python3.12 | python3.11
      - libc6 (>= 2.28)
      - libgcc-s1
      - procps
    scripts:
      postremove: scripts/postremove
  rpm:
    depends:
      - (python3.14 or python3.13 or python3.12 or python3.11)
      - glibc >= 2.28
      - libgcc
      - findutils
      - util-linux

deb:
  compression: zstd

rpm:
  compression: zstd
  # The default is the name of the build machine.
  buildhost: localhost
