---
- name: Build and rehearse
  when: "'failure' not in vllm_outcome"
  block:
    - name: Find the state folder
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_probe
        tasks_from: inputs

    - name: Fetch kernels that other nodes lack
      fleetops.vllm.build:
        state_dir: "{{ vllm_state_dir }}"
        release: "{{ vllm_outcome.staged.release }}"
        kernels: "{{ vllm_server_rollout.donors[inventory_hostname] }}"
        share: "{{ vllm_server_rollout.donors[inventory_hostname] }}"
      when: inventory_hostname in vllm_server_rollout.donors

    - name: Build the kernels
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_kernels
        tasks_from: build
      vars:
        vllm_kernels_shared: "{{ vllm_server_rollout.shared }}"
        vllm_kernels_attempts: "{{ vllm_server_rollout.budget + 1 }}"

    - name: Rehearse the release beside the old server
      fleetops.vllm.release:
        state: rehearsed
        state_dir: "{{ vllm_state_dir }}"
        release: "{{ vllm_outcome.staged.release }}"
        first_of_kind: "{{ inventory_hostname in vllm_server_rollout.testers }}"
        timeout: "{{ vllm_rehearsal_timeout }}"
      when: "'rehearse' in vllm_outcome.staged.todo"
      register: vllm_server_rehearsed

    - name: Note what the rehearsal left out
      ansible.builtin.set_fact:
        vllm_outcome: >-
          {{ vllm_outcome
             | combine({'left_out': vllm_server_rehearsed.left_out, 'untested': vllm_server_rehearsed.untested}) }}
      when: vllm_server_rehearsed is not skipped
  rescue:
    - name: Note the failure
      ansible.builtin.import_tasks: failed.yml

- name: Count failures against the budget
  ansible.builtin.import_tasks: advance.yml
