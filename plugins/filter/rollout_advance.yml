---
DOCUMENTATION:
  name: rollout_advance
  short_description: Update a rollout's plan after a batch
  version_added: 0.1.0
  description:
    - Counts the batch's failures against the budget, and notes the kinds of node on which the release is proven.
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
    lost:
      description: Hosts that Ansible has dropped from the play.
      type: list
      elements: str
      required: true
    rollout:
      description: The plan so far.
      type: dict
      required: true

EXAMPLES: |
  result: >-
    {{ ansible_play_hosts_all | fleetops.vllm.rollout_advance(hostvars, rollout=plan, lost=[]) }}

RETURN:
  _value:
    description: The new plan.
    type: dict
