---
- name: Install the stand-in for vLLM
  hosts: gpu-nodes
  gather_facts: false
  tasks:
    - name: Copy the stand-in
      ansible.builtin.copy:
        src: "{{ playbook_dir }}/../../tests/support/fake_vllm/"
        dest: /opt/stand-in/
        mode: "0644"
        directory_mode: "0755"

    - name: Copy the trap that halts a commit
      ansible.builtin.copy:
        src: trap
        dest: /opt/
        mode: "0755"
        directory_mode: "0755"
