---
- name: See whether the server can be stopped
  fleetops.vllm.rollout:
    verb: stop

- name: Take the turns
  ansible.builtin.import_tasks: among_peers.yml
