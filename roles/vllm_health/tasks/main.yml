---
- name: Wait for the server, and ask it real questions
  fleetops.vllm.health:
    step: ask
  register: vllm_health_result

- name: Compare its answers with those of the other nodes
  fleetops.vllm.health:
    step: compare
  register: vllm_health_result
