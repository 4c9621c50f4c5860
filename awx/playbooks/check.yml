---
- name: Refuse a job that cannot serve as a check
  hosts: all
  gather_facts: false
  tasks:
    - name: Require check mode
      ansible.builtin.fail:
        msg: This job would deploy without approval. Set its job type to Check.
      when: not ansible_check_mode
      run_once: true

    - name: Require the project's revision
      ansible.builtin.fail:
        msg: AWX gave no awx_project_revision, so a later job could not tell whether the project has changed. Use a git project.
      when: awx_project_revision | default('') is falsy
      run_once: true

- name: Predict the deploy
  ansible.builtin.import_playbook: deploy.yml

- name: Hand on what was checked
  hosts: all
  gather_facts: false
  tasks:
    # An artifact becomes an extra variable of the workflow's later jobs.
    - name: Publish the project's revision and the payloads' commits
      ansible.builtin.set_stats:
        data:
          vllm_checked:
            project_revision: "{{ awx_project_revision }}"
            # As one text, so that a ref like 1.10 does not arrive as a number.
            payloads: >-
              {{ ansible_play_hosts | map('extract', hostvars, ['vllm_outcome', 'staged', 'payloads'])
                 | flatten | unique | to_json }}
        aggregate: false
      run_once: true
