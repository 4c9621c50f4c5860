---
- name: End the run
  vars:
    vllm_server_report: >-
      {{ ansible_play_hosts_all | fleetops.vllm.fleet_report(
           hostvars, rollout=vllm_server_rollout if vllm_server_rolls | default(true) else {},
           check_mode=ansible_check_mode) }}
  block:
    - name: Fail where a node failed
      ansible.builtin.fail:
        msg: "{{ [vllm_outcome.failure, vllm_outcome.healing_failure | default('')] | select | join('\n\nThen: ') }}"
      when: "'failure' in vllm_outcome"
  always:
    - name: Publish the result as data
      ansible.builtin.set_stats:
        data:
          vllm: "{{ vllm_server_report.data }}"
        aggregate: false
      run_once: true

    - name: Result
      ansible.builtin.debug:
        # JSON shows a list as lines, and YAML a text.
        msg: "{{ vllm_server_report.lines | join('\n') ~ '\n' if format == 'yaml' else vllm_server_report.lines }}"
      vars:
        format: "{{ lookup('ansible.builtin.config', 'result_format', plugin_type='callback', plugin_name='default') }}"
      run_once: true
