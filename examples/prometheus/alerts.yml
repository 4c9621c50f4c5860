---
# For the servers in vllm_prometheus_file. docs/monitoring.md says what to do about each alert.
groups:
  - name: vllm
    rules:
      - alert: VllmDown
        expr: max by (vllm_node, vllm_pool) (up{vllm_node!=""}) == 0
        # Longer than a restart takes to load the model.
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.vllm_node }} has not answered for 10 minutes."

      # A frozen engine still answers /health and /metrics. A healthy prefill can be silent for minutes.
      - alert: VllmStalled
        expr: |
          sum by (vllm_node, vllm_pool) (vllm:num_requests_running{vllm_node!=""} + vllm:num_requests_waiting) > 0
          unless on (vllm_node)
          (rate(vllm:generation_tokens_total[5m]) > 0 or rate(vllm:prompt_tokens_total[5m]) > 0)
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.vllm_node }} has requests, and has processed no token for at least 10 minutes."

      # Not every vLLM publishes its start time. A deploy that reverts has two outages, so this waits for a third.
      - alert: VllmRestarting
        expr: sum by (vllm_node, vllm_pool) (resets(up{vllm_node!=""}[1h])) >= 3
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.vllm_node }} has gone down {{ $value }} times within an hour."

      - alert: VllmMixedReleases
        expr: count by (vllm_pool) (count by (vllm_pool, vllm_configuration) (up{vllm_node!=""})) > 1
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: "The servers of {{ $labels.vllm_pool }} have run {{ $value }} different configurations for 2 hours."
