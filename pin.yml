---
- name: Run the pin playbook from this checkout
  ansible.builtin.import_playbook: playbooks/pin.yml
