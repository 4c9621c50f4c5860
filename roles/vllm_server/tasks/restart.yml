---
- name: Stage the release that the node serves
  fleetops.vllm.rollout:
    verb: restart

- name: Take the turns
  ansible.builtin.import_tasks: among_peers.yml
