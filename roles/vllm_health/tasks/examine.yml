---
- name: Wait for the server, and ask it real questions
  fleetops.vllm.health:
    state_dir: "{{ vllm_state_dir }}"
    release: "{{ vllm_health_release | default(omit) }}"
    pid: "{{ vllm_health_pid | default(omit, true) }}"
    checks: "{{ vllm_health_checks | default(omit) }}"
    secrets: "{{ vllm_health_secrets | default(omit) }}"
    ready_timeout: "{{ vllm_ready_timeout }}"
    request_timeout: "{{ vllm_request_timeout }}"
    min_tokens_per_second: "{{ vllm_min_tokens_per_second if vllm_health_gated | default(true) else 0 }}"
    max_slowdown: "{{ vllm_max_slowdown if vllm_health_gated | default(true) else 100 }}"
  register: vllm_health_result
