---
- name: Run the image playbook from this checkout
  ansible.builtin.import_playbook: playbooks/image.yml
