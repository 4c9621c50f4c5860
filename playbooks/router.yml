---
- name: Install the routers
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  vars:
    vllm_router_says_failures: true
  tasks:
    - name: Find the hosts that servers name as their router
      fleetops.vllm.router:
        step: find
      run_once: true
      register: vllm_router_found

    - name: Install the router
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_router
      when: inventory_hostname in vllm_router_found.routers
