---
- name: Pin packs to the nodes' original files
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Write the pins
      vars:
        vllm_server_reports: true
      block:
        - name: Probe the node
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_probe
          vars:
            vllm_preflight: false

        - name: Write the pins
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_patch
            tasks_from: pin

        - name: Note the result
          fleetops.vllm.rollout:
            step: note
            result: "{{ vllm_patch_pinned }}"
      rescue:
        - name: Note the failure
          ansible.builtin.include_role:
            name: fleetops.vllm.vllm_server
            tasks_from: failed

    - name: Report
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: report
