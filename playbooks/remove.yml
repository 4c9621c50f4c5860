---
- name: Remove the service, and restore the vendor's files
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Remove the service, and restore the vendor's files
      block:
        - name: Probe the node
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_probe
          vars:
            vllm_preflight: false

        - name: Take the node out of service
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_server
            tasks_from: leave

        - name: Stop the server, restore the files, and delete the state
          fleetops.vllm.release:
            state: absent
            state_dir: "{{ vllm_state_dir }}"
            roots: "{{ vllm_probe.node.roots.vllm | map(attribute='path') | list }}"
            drain_timeout: "{{ vllm_drain_timeout }}"
            overwrite_edits: "{{ vllm_overwrite_edits | default(omit) }}"
          register: vllm_removed

        - name: Note the result
          ansible.builtin.set_fact:
            vllm_outcome:
              removed: "{{ vllm_removed }}"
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
