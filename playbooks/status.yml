---
- name: Show the fleet
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Show the fleet
      block:
        - name: Probe the node
          ansible.builtin.import_role:
            name: fleetops.vllm.vllm_probe
          vars:
            vllm_preflight: false

        - name: Read the release, and hash its files
          fleetops.vllm.status_info:
            state_dir: "{{ vllm_state_dir }}"
            roots: "{{ vllm_probe.node.roots.vllm | map(attribute='path') | list }}"
          register: vllm_status

        - name: Note the result
          ansible.builtin.set_fact:
            vllm_outcome:
              status: "{{ vllm_status.status }}"
              facts: "{{ vllm_probe.node }}"

        - name: Note drift as a failure
          ansible.builtin.set_fact:
            vllm_outcome: "{{ vllm_outcome | combine({'failure': vllm_drift}) }}"
          vars:
            vllm_drift: |-
              Managed files have drifted. A deploy repairs them:
              {% for file in vllm_status.status.drift %}
              - {{ file.path }} was {{ file.kind }}
              {% endfor %}
          when: vllm_status.status.drift | length > 0 and vllm_fail_on_drift | bool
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
