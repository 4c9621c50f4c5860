---
- name: Put the node back on its last good release
  block:
    - name: Stage the last good release
      fleetops.vllm.release:
        state: last_good
        state_dir: "{{ vllm_state_dir }}"
        release: "{{ vllm_outcome.staged.release }}"
        secrets: "{{ vllm_server_secrets }}"
      register: vllm_server_last_good

    - name: Serve the last good release
      ansible.builtin.import_tasks: serve.yml
      vars:
        vllm_server_target: "{{ vllm_server_last_good }}"

    - name: Note the way back
      ansible.builtin.set_fact:
        vllm_outcome: "{{ vllm_outcome | combine({'healed': vllm_server_last_good}) }}"
      when: vllm_server_last_good.release is truthy
  rescue:
    - name: Note that the way back failed
      ansible.builtin.set_fact:
        vllm_outcome: "{{ vllm_outcome | combine({'healing_failure': ansible_failed_result.msg | default('') | string}) }}"
