---
# A failure is data until the report, so that the other hosts go on and every run ends with a line a node.
- name: Note the failure
  ansible.builtin.set_fact:
    vllm_outcome: "{{ vllm_server_so_far | default(vllm_outcome) | combine(vllm_server_failure) }}"
  vars:
    vllm_server_failure:
      failure: "{{ ansible_failed_result.msg | default('The task ' ~ ansible_failed_task.name ~ ' failed.') | string }}"
      unreachable: "{{ ansible_failed_result.node_unreachable | default(false) }}"
