---
DOCUMENTATION:
  name: rollback_time
  short_description: Find the moment to which a rollback returns
  version_added: 0.1.0
  description:
    - That of the named deploy, or just before the fleet's latest.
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
    label:
      description: A deploy's label, or null.
      type: str
      required: true

EXAMPLES: |
  result: >-
    {{ ansible_play_hosts_all | fleetops.vllm.rollback_time(hostvars, label=none) }}

RETURN:
  _value:
    description: Seconds since the epoch.
    type: float
