---
- name: Try one canary of each kind
  hosts: "{{ hostvars['localhost']['vllm_rollout']['canaries'] | default('!all') }}"
  serial: 1
  gather_facts: false
  tasks:
    - name: Roll the canary
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: batch
      vars:
        vllm_server_canaries: true

- name: Roll the other nodes in batches
  hosts: "{{ hostvars['localhost']['vllm_rollout']['rest'] | default('!all') }}"
  serial: "{{ hostvars['localhost']['vllm_rollout']['batch_size'] | default(1) }}"
  gather_facts: false
  tasks:
    - name: Roll the batch
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: batch
      vars:
        vllm_server_canaries: false

- name: Report
  hosts: all
  gather_facts: false
  tasks:
    - name: Report
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_server
        tasks_from: report
