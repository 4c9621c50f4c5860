---
- name: Ask the server, and write its answers
  fleetops.vllm.record:
  register: vllm_health_result
