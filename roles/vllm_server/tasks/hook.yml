---
- name: Run the hook
  # playbooks/callback_plugins/ turns a task that cannot connect into a failure of this node.
  ignore_unreachable: "{{ vllm_outcome.hooks_are_heard }}"
  block:
    - name: Take the server out of its router
      ansible.builtin.include_role:
        name: fleetops.vllm.vllm_router
        tasks_from: take_out
      when: vllm_outcome.routing == 'take_out'

    - name: Run the hook
      # If the hook imports a file, ansible-core 2.16 evaluates this again, without what the host has registered.
      ansible.builtin.include_tasks: "{{ vllm_outcome.hook | default(vllm_server_hook) }}"
      when: vllm_outcome.hook is truthy

    - name: Put the server back into its router
      ansible.builtin.include_role:
        name: fleetops.vllm.vllm_router
        tasks_from: put_back
      when: vllm_outcome.routing == 'put_back'
  rescue:
    - name: Note that the hook failed
      fleetops.vllm.rollout:
        step: after_hook
        failure: "{{ ansible_failed_result.msg | default('Its error is above.', true) }}"
