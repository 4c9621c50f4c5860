---
- name: Install the router, and see that it answers
  fleetops.vllm.router:
    step: present
    settings: "{{ vllm_router_settings }}"
  when: vllm_router_state == 'present'

- name: Remove the router
  fleetops.vllm.router:
    step: absent
    settings: "{{ vllm_router_settings }}"
  when: vllm_router_state == 'absent'
