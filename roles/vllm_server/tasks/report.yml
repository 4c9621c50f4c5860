---
- name: Collect the results
  fleetops.vllm.rollout:
    step: report
  run_once: true
  register: vllm_server_report

- name: Publish them as data
  ansible.builtin.set_stats:
    data:
      vllm: "{{ vllm_server_report.data }}"
    aggregate: false
  run_once: true

- name: End the run
  block:
    - name: Fail where a node has failed
      fleetops.vllm.rollout:
        step: outcome
      register: vllm_outcome
  always:
    - name: Result
      ansible.builtin.debug:
        # JSON shows a list as lines, and YAML a text.
        msg: "{{ vllm_server_report.lines | join('\n') ~ '\n' if format == 'yaml' else vllm_server_report.lines }}"
      vars:
        format: "{{ lookup('ansible.builtin.config', 'result_format', plugin_type='callback', plugin_name='default') }}"
      run_once: true
