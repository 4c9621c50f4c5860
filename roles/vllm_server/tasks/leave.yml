---
- name: Take the node out of service
  when: vllm_before_drain_tasks is truthy
  block:
    - name: Note that the node leaves service
      fleetops.vllm.release:
        state: draining
        state_dir: "{{ vllm_state_dir }}"

    - name: Run the hook that takes the node out of service
      ansible.builtin.include_tasks: "{{ vllm_before_drain_tasks }}"
