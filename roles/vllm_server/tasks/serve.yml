---
- name: Drain, stop, commit and start
  fleetops.vllm.release:
    state: started
    state_dir: "{{ vllm_state_dir }}"
    release: "{{ vllm_server_target.release }}"
    label: "{{ vllm_server_rollout.label }}"
    time: "{{ vllm_server_rollout.time }}"
    secrets: "{{ vllm_server_secrets }}"
    drain_timeout: "{{ vllm_drain_timeout }}"
    timeout: "{{ vllm_rehearsal_timeout }}"
  when: "'start' in vllm_server_target.todo"
  register: vllm_server_started

- name: Verify the release, and return to service
  when: "'verify' in vllm_server_target.todo"
  block:
    - name: Verify the release
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_health
        tasks_from: examine
      vars:
        vllm_health_release: "{{ vllm_server_target.release }}"
        vllm_health_pid: "{{ vllm_server_started.pid | default(none) }}"
        # The way back must not fail for being slower than what it replaces.
        vllm_health_gated: "{{ vllm_server_target.is_new | default(false) }}"

    - name: Record the release as the last good one
      fleetops.vllm.release:
        state: verified
        state_dir: "{{ vllm_state_dir }}"
        release: "{{ vllm_server_target.release }}"
        label: "{{ vllm_server_rollout.label }}"
        time: "{{ vllm_server_rollout.time }}"
        speed: "{{ vllm_health_result.speed | default(omit, true) }}"

    - name: Run the hook that puts the node back in service
      ansible.builtin.include_tasks: "{{ vllm_after_verify_tasks }}"
      when: vllm_after_verify_tasks is truthy

    - name: Record that the node is in service
      fleetops.vllm.release:
        state: in_service
        state_dir: "{{ vllm_state_dir }}"
        release: "{{ vllm_server_target.release }}"
