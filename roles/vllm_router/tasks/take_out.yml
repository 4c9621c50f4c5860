---
# For a server's host. It also runs as a hook, so it uses none of the role's defaults.
- name: Take the server out of its router
  fleetops.vllm.router:
    step: take_out
  delegate_to: "{{ vllm_router_host | default(inventory_hostname, true) }}"
  when: vllm_router_host | default('') is truthy
