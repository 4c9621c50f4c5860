---
- name: Stage the release that the node served
  fleetops.vllm.rollout:
    verb: start

- name: Take the turns
  ansible.builtin.import_tasks: among_peers.yml
