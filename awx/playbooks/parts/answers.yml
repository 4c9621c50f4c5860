---
# An extra variable hides the inventory's value even when it is empty. So a survey has variables of its own,
# and only an answer that says something replaces the real one.
- name: Read the survey
  hosts: all
  gather_facts: false
  vars:
    # From ansible-core 2.19, AWX's strings are read as YAML scalars: "" is null, "2" is 2 and "1.10" is 1.1.
    vllm_survey:
      vllm_payload_ref: "{{ vllm_survey_payload_ref | default(none) }}"
      vllm_label: "{{ vllm_survey_label | default(none) }}"
      vllm_rollback_to: "{{ vllm_survey_rollback_to | default(none) }}"
      vllm_batch_size: "{{ vllm_survey_batch_size | default(none) }}"
      vllm_failure_budget: "{{ vllm_survey_failure_budget | default(none) }}"
      vllm_rehearse_only: "{{ vllm_survey_rehearse_only | default(none) }}"
      vllm_force_restart: "{{ vllm_survey_force_restart | default(none) }}"
      vllm_fail_on_drift: "{{ vllm_survey_fail_on_drift | default(none) }}"
      vllm_expect_change: "{{ vllm_survey_expect_change | default(none) }}"
      vllm_compare_rounds: "{{ vllm_survey_compare_rounds | default(none) }}"
      vllm_reason: "{{ vllm_survey_reason | default(none) }}"
      vllm_checks: "{{ vllm_survey_checks | default(none) }}"
  tasks:
    - name: Refuse a name that has lost its spelling
      ansible.builtin.fail:
        msg: >-
          A ref or label arrived as the value {{ vllm_survey_mangled | first }}, which may not be what was typed.
          Write a ref in full, like refs/tags/1.10, and start a label with a letter, like v1.10.
      vars:
        vllm_survey_mangled: >-
          {{ [vllm_survey.vllm_payload_ref] | select('number') | list
             + [vllm_survey.vllm_label, vllm_survey.vllm_rollback_to] | select('number') | reject('integer') | list }}
      when: vllm_survey_mangled | length > 0
      run_once: true

    - name: Take the answers that are not empty # noqa: var-naming[no-jinja]
      ansible.builtin.set_fact:
        "{{ item.key }}": "{{ item.value | replace(',', ' ') | split if item.key == 'vllm_checks' else item.value | trim }}"
      loop: "{{ vllm_survey | dict2items | rejectattr('value', 'none') | list }}"
      when: item.value | trim != ''
      run_once: true
