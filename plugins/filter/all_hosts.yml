---
DOCUMENTATION:
  name: all_hosts
  short_description: Give the pattern for all hosts, and refuse an empty inventory
  version_added: 0.1.0
  description:
    - Ansible only warns of an inventory that is empty or unreadable, and the run then succeeds with nothing done.
    - It serves the collection's playbooks, in their first play's C(hosts). C(--syntax-check) and the like need no host.
  author: The fleetops.vllm maintainers (!UNKNOWN)
  options:
    _input:
      description: The inventory's host names.
      type: list
      elements: str
      required: true

EXAMPLES: |
  result: "{{ groups['all'] | fleetops.vllm.all_hosts }}"

RETURN:
  _value:
    description: The pattern C(all).
    type: str
