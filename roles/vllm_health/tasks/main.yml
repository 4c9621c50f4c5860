---
- name: Wait for the server, and ask it real questions
  fleetops.vllm.health:
    state_dir: "{{ vllm_state_dir }}"
    checks: "{{ vllm_checks }}"
    secrets:
      api_key: "{{ vllm_api_key }}"
      env: "{{ vllm_secret_env }}"
    ready_timeout: "{{ vllm_ready_timeout }}"
    request_timeout: "{{ vllm_request_timeout }}"
    min_tokens_per_second: "{{ vllm_min_tokens_per_second }}"
    max_slowdown: "{{ omit if vllm_max_slowdown in [none, ''] else vllm_max_slowdown }}"
    agreement: "{{ vllm_agreement }}"
    agreement_limit: "{{ vllm_agreement_limit | default(omit, true) }}"
    expect_change: "{{ vllm_expect_change }}"
  register: vllm_health_result
