---
DOCUMENTATION:
  name: rollout_plan
  short_description: Plan a rollout over staged nodes
  version_added: 0.1.0
  description:
    - Chooses the nodes that prepare, donate kernels, go first as canaries and follow in batches.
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
      description: The deploy's name. The default is the time.
      type: str
      required: true
    budget:
      description: How many nodes may fail, or a percentage.
      type: raw
      required: true
    batch_size:
      description: How many nodes restart at once, or a percentage.
      type: raw
      required: true
    lost:
      description: Hosts that Ansible has dropped from the play.
      type: list
      elements: str
      required: true
    prepare:
      description: False ends the plan after staging.
      type: bool
      required: true
    roll:
      description: False ends the plan after the rehearsal.
      type: bool
      required: true

EXAMPLES: |
  result: >-
    {{ ansible_play_hosts_all | fleetops.vllm.rollout_plan(
         hostvars, label=none, budget=0, batch_size=2, lost=[], prepare=true, roll=true) }}

RETURN:
  _value:
    description: The plan.
    type: dict
