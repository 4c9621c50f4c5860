---
- name: Run the hook
  # playbooks/callback_plugins/ turns a task that cannot connect into a failure of this node.
  ignore_unreachable: "{{ vllm_outcome.hooks_are_heard }}"
  block:
    - name: Run the hook
      ansible.builtin.include_tasks: "{{ vllm_outcome.hook }}"
      when: vllm_outcome.hook is truthy
  rescue:
    - name: Note that the hook failed
      fleetops.vllm.rollout:
        step: hook_failed
        failure: "{{ ansible_failed_result.msg | default('Its error is above.', true) }}"
