---
- name: Take servers out of their router, or put them back
  hosts: gpu-nodes
  gather_facts: false
  tasks:
    - name: Tell the router
      ansible.builtin.include_role:
        name: fleetops.vllm.vllm_router
        tasks_from: "{{ move }}"
