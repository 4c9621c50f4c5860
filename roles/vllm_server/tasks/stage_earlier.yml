---
- name: Read the nodes' deploys
  block:
    - name: Find the state folder
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_probe
        tasks_from: inputs

    - name: Read the node's deploys
      fleetops.vllm.status_info:
        state_dir: "{{ vllm_state_dir }}"
      register: vllm_server_status

    - name: Note the node's deploys
      ansible.builtin.set_fact:
        vllm_outcome:
          status: "{{ vllm_server_status.status }}"
  rescue:
    - name: Note the failure
      ansible.builtin.import_tasks: failed.yml
      vars:
        vllm_server_so_far: {}

- name: Stage the earlier release
  block:
    - name: Find the deploy to return to
      ansible.builtin.set_fact:
        vllm_server_as_of: "{{ ansible_play_batch | fleetops.vllm.rollback_time(hostvars, label=vllm_rollback_to) }}"
      run_once: true

    - name: Stage the release that the node served then
      when: "'failure' not in vllm_outcome and vllm_outcome.status.history | length > 0"
      block:
        - name: Stage the release that the node served then
          fleetops.vllm.release:
            state: earlier
            state_dir: "{{ vllm_state_dir }}"
            as_of: "{{ vllm_server_as_of }}"
            secrets: "{{ vllm_server_secrets }}"
            overwrite_edits: "{{ vllm_overwrite_edits | default(omit) }}"
          register: vllm_server_earlier

        - name: Note what remains to be done
          ansible.builtin.set_fact:
            vllm_outcome:
              staged: "{{ vllm_server_earlier }}"
  rescue:
    - name: Note the failure
      ansible.builtin.import_tasks: failed.yml
      when: "'failure' not in vllm_outcome"

- name: Plan the rollout
  ansible.builtin.import_tasks: plan.yml
