---
- name: Pin packs to the nodes' original files
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Pin packs to the nodes' original files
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
          ansible.builtin.set_fact:
            vllm_outcome:
              written: "{{ vllm_patch_pinned.written }}"
      rescue:
        - name: Note the failure
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_server
            tasks_from: failed
          vars:
            vllm_server_so_far: {}

    - name: Report
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: report
      vars:
        vllm_server_rolls: false
