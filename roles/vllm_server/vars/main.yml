---
# The stage module's options.
vllm_server_release:
  state_dir: "{{ vllm_state_dir }}"
  python: "{{ vllm_python | default(none, true) }}"
  env: "{{ vllm_env }}"
  command: "{{ vllm_command }}"
  model_copy: "{{ vllm_server_model | default(none) if vllm_model_source else none }}"
  preflight: "{{ vllm_preflight }}"
  packs: "{{ vllm_packs }}"
  payload_ref: "{{ vllm_payload_ref }}"
  payload_commits: "{{ vllm_payload_commits }}"
  roots: "{{ vllm_roots }}"
  install: "{{ vllm_install }}"
  runtime: "{{ vllm_runtime }}"
  originals: "{{ vllm_originals }}"
  overwrite_edits: "{{ vllm_overwrite_edits }}"
  keep_releases: "{{ vllm_keep_releases }}"
  force: "{{ vllm_force_restart }}"
  checks: "{{ vllm_checks }}"
  forbid_log: "{{ vllm_forbid_log }}"
  require_log: "{{ vllm_require_log }}"
  allow_log: "{{ vllm_allow_log }}"
  kernels:
    toolchain: "{{ vllm_toolchain }}"
    arch: "{{ vllm_kernel_arch }}"
    jobs: "{{ vllm_build_jobs }}"
  server:
    model: "{{ vllm_model }}"
    args: "{{ vllm_args }}"
    host: "{{ vllm_host }}"
    port: "{{ vllm_port }}"
    allow_unauthenticated: "{{ vllm_allow_unauthenticated }}"
    manager: "{{ vllm_service_manager }}"
    name: "{{ vllm_service_name }}"
    user: "{{ vllm_user }}"
    stop_timeout: "{{ vllm_stop_timeout }}"
    hang_timeout: "{{ vllm_hang_timeout }}"
  replica:
    name: "{{ vllm_replica }}"
    port: "{{ vllm_replica_port }}"
  legacy:
    stop: "{{ vllm_legacy_stop }}"
    start: "{{ vllm_legacy_start }}"
    port: "{{ vllm_legacy_port }}"

# The model module's settings.
vllm_server_source:
  source: "{{ vllm_model_source }}"
  model: "{{ vllm_model }}"
  args: "{{ vllm_args }}"
  command: "{{ vllm_command }}"
  python: "{{ vllm_python }}"
  env: "{{ vllm_env }}"
  runtime: "{{ vllm_runtime }}"
  secret_env: "{{ vllm_secret_env }}"
  bandwidth: "{{ vllm_model_bandwidth }}"
  peers: "{{ vllm_model_peers }}"
  peer_address: "{{ vllm_model_peer_address or vllm_address or ansible_host | default(inventory_hostname) }}"
  peer_port: "{{ vllm_model_peer_port }}"

vllm_server_source_state_dir: >-
  {{ hostvars[vllm_model_source.host | default(inventory_hostname)].vllm_state_dir | default(vllm_state_dir) }}

vllm_server_secrets:
  api_key: "{{ vllm_api_key }}"
  env: "{{ vllm_secret_env }}"

# The rollout module's settings. A playbook reads only those that it needs.
vllm_server_node:
  state_dir: "{{ vllm_state_dir }}"
  python: "{{ vllm_python }}"
  env: "{{ vllm_env }}"
  command: "{{ vllm_command }}"
  server:
    host: "{{ vllm_host }}"
    port: "{{ vllm_port }}"
  ready_timeout: "{{ vllm_ready_timeout }}"
  request_timeout: "{{ vllm_request_timeout }}"
  fail_on_drift: "{{ vllm_fail_on_drift }}"
  log_lines: "{{ vllm_log_lines }}"

vllm_server_request_limit: >-
  {{ hostvars[vllm_router_host or inventory_hostname].vllm_router_request_timeout | default(1800) }}
vllm_server_stopping:
  overwrite_edits: "{{ vllm_overwrite_edits }}"
  drain_timeout: "{{ vllm_server_request_limit if vllm_drain_timeout is none else vllm_drain_timeout }}"
  before_drain_tasks: "{{ vllm_before_drain_tasks }}"
  after_verify_tasks: "{{ vllm_after_verify_tasks }}"
  router_host: "{{ vllm_router_host }}"

vllm_server_rolling:
  force_restart: "{{ vllm_force_restart }}"
  rehearsal_timeout: "{{ vllm_rehearsal_timeout }}"
  min_tokens_per_second: "{{ vllm_min_tokens_per_second }}"
  max_slowdown: "{{ vllm_max_slowdown }}"
  agreement: "{{ vllm_agreement }}"
  agreement_limit: "{{ vllm_agreement_limit }}"
  expect_change: "{{ vllm_expect_change }}"
  load: "{{ vllm_load }}"
  soak_seconds: "{{ vllm_soak_seconds }}"
  label: "{{ vllm_label }}"
  rollback_to: "{{ vllm_rollback_to }}"
  rehearse_only: "{{ vllm_rehearse_only }}"
  batch_size: "{{ vllm_batch_size }}"
  failure_budget: "{{ vllm_failure_budget }}"
  min_available: "{{ vllm_min_available }}"
  on_failure: "{{ vllm_on_failure }}"

vllm_server_comparing:
  compare_rounds: "{{ vllm_compare_rounds }}"
  compare_silence: "{{ vllm_compare_silence }}"
  compare_dir: "{{ vllm_compare_dir }}"
