---
- name: Stage the release
  block:
    - name: Read the kernels' settings
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_kernels
        tasks_from: inputs

    - name: Read the checks' settings
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_health
        tasks_from: inputs

    - name: Probe the node
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_probe

    - name: Stage the release
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_patch
        tasks_from: stage
      vars:
        vllm_patch_serves: true

    - name: Note what remains to be done
      ansible.builtin.set_fact:
        vllm_outcome:
          staged: "{{ vllm_patch_staged }}"
  rescue:
    - name: Note the failure
      ansible.builtin.import_tasks: failed.yml
      vars:
        vllm_server_so_far: {}

- name: Plan the rollout
  ansible.builtin.import_tasks: plan.yml
