---
# The two downloads of patch_ops.sh.
- name: Fetch what patch_ops.sh needs from the network
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Download the transformers wheel into the checkout  # noqa: run-once[task]
      ansible.builtin.command:
        cmd: "{{ ansible_playbook_python | quote }} -m pip download --no-deps --dest wheels transformers==4.55.3"
        chdir: "{{ bi100_checkout }}/qwen3_6_scripts"
        creates: wheels/transformers-4.55.3*.whl
      delegate_to: localhost
      become: false
      run_once: true

    - name: Install ninja
      ansible.builtin.apt:
        name: ninja-build
        cache_valid_time: 3600
      become: true
