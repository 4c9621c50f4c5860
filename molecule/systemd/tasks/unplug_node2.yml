---
- name: Pull node2's cable, now that it has prepared and before its turn
  ansible.builtin.command:
    argv: ["{{ ansible_playbook_python }}", -m, tools.lab, unplug, node2]
    chdir: "{{ lab_checkout }}"
  delegate_to: localhost
  changed_when: true
  when: inventory_hostname == 'node1'
