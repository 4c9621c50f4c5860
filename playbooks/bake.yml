---
- name: Bake files, kernels and the launcher into an image
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Bake the release
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
      vars:
        vllm_service_manager: baked
