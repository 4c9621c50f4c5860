---
# For a server's host. It also runs as a hook, so it uses none of the role's defaults.
- name: See where the server listens
  fleetops.vllm.router:
    step: locate
  register: vllm_router_located
  when: vllm_router_host | default('') is truthy

- name: Put the server back into its router
  fleetops.vllm.router:
    step: put_back
    servers: ["{{ vllm_router_located }}"]
  delegate_to: "{{ vllm_router_host | default(inventory_hostname, true) }}"
  when: vllm_router_host | default('') is truthy
