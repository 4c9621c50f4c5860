---
- name: Replace the release
  block:
    - name: Find the state folder
      ansible.builtin.import_role:
        name: fleetops.vllm.vllm_probe
        tasks_from: inputs

    - name: Take the node out of service
      ansible.builtin.import_tasks: leave.yml

    - name: Serve the staged release
      ansible.builtin.import_tasks: serve.yml
      vars:
        vllm_server_target: "{{ vllm_outcome.staged }}"

    - name: Note the success
      ansible.builtin.set_fact:
        vllm_outcome: "{{ vllm_outcome | combine({'done': true, 'speed': vllm_health_result.speed | default(none)}) }}"
  rescue:
    - name: Note the failure
      ansible.builtin.import_tasks: failed.yml

    - name: Put the node back on its last good release
      ansible.builtin.include_tasks: heal.yml
