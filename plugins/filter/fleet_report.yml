---
DOCUMENTATION:
  name: fleet_report
  short_description: Summarise a run
  version_added: 0.1.0
  description:
    - Gives one readable line a node, and the same as data.
    - It serves the collection's playbooks, and reads each host's C(vllm_outcome).
  author: The fleetops.vllm maintainers (!UNKNOWN)
  positional: hostvars
  options:
    _input:
      description: Host names.
      type: list
      elements: str
      required: true
    hostvars:
      description: Ansible's C(hostvars).
      type: dict
      required: true
    rollout:
      description: The plan, or an empty mapping.
      type: dict
      required: true
    check_mode:
      description: Whether the run only predicted.
      type: bool
      required: true

EXAMPLES: |
  result: >-
    {{ ansible_play_hosts_all | fleetops.vllm.fleet_report(hostvars, rollout={}, check_mode=false) }}

RETURN:
  _value:
    description: C(lines) and C(data).
    type: dict
