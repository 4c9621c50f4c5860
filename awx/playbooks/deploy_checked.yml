---
- name: Hold the deploy to what was checked
  hosts: all
  gather_facts: false
  tasks:
    - name: Require a check
      ansible.builtin.fail:
        msg: No check job ran before this one, so nothing was deployed. Launch the workflow instead.
      when: vllm_checked is undefined
      run_once: true

    - name: Require the project's revision that was checked
      ansible.builtin.fail:
        msg: >-
          The check ran on revision {{ vllm_checked.project_revision }} of the project, and this job has
          {{ awx_project_revision | default('none', true) }}. Nothing was deployed. Launch the workflow again.
      when: vllm_checked.project_revision != awx_project_revision | default('')
      run_once: true

    - name: Take the payloads' commits that were checked
      ansible.builtin.set_fact:
        vllm_payload_commits: "{{ vllm_checked.payloads | from_json }}"
      run_once: true

- name: Deploy
  ansible.builtin.import_playbook: deploy.yml
