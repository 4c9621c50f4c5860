---
- name: Install the current vLLM
  hosts: "{{ groups['current'] | default('gpu-nodes') }}"
  gather_facts: false
  vars:
    shared: /opt/runtimes/0.36/lib/python3.11/site-packages
    own: /opt/vllm/lib/python3.11/site-packages
  tasks:
    - name: Make an environment, with the Python that the lock is for
      ansible.builtin.command:
        argv: [/usr/bin/python3.11, -m, venv, --without-pip, /opt/vllm]
        creates: /opt/vllm

    - name: Let it import the host's copy of vLLM's dependencies
      ansible.builtin.copy:
        content: "{{ shared }}\n"
        dest: "{{ own }}/shared.pth"
        mode: "0644"

    - name: Give it a vLLM of its own
      ansible.builtin.command:
        argv: [cp, -a, "{{ shared }}/vllm", "{{ shared }}/vllm-0.36.0.dist-info", "{{ own }}"]
        creates: "{{ own }}/vllm"
