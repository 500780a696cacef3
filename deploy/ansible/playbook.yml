---
# ansible-playbook --inventory INVENTORY playbook.yml --extra-vars gpu_cgroup_reconciler_package=FILE_OR_URL
# docs/install.md#install-with-ansible describes the variables.
- name: Keep the GPUs in running containers
  hosts: gpu_nodes
  become: true
  gather_facts: false
  serial: [1, 10%, 100%]
  max_fail_percentage: 0
  roles:
    - gpu_cgroup_reconciler
