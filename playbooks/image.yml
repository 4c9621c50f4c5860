---
- name: Check that there is an image to start from
  hosts: "{{ groups['all'] | fleetops.vllm.all_hosts }}"
  gather_facts: false
  tasks:
    - name: Refuse a host without an image
      ansible.builtin.fail:
        msg: "Nothing names an image. Set `vllm_runtime: {image: NAME}`."
      when: vllm_runtime | default(none) is falsy and vllm_command | default(none) is falsy

    - name: Refuse a model that would have to be brought
      ansible.builtin.fail:
        msg: An image has no model. Unset vllm_model_source, and set vllm_model to where its containers will find one.
      when: vllm_model_source | default(none) is truthy

- name: Bake each host's release on the controller
  ansible.builtin.import_playbook: bake.yml
  # The host lends its variables. Nothing reaches it, its server or its balancer.
  vars: &on_the_controller
    ansible_connection: local
    ansible_python_interpreter: "{{ ansible_playbook_python }}"
    # A few paths in the image lie below this folder, and an image's /root is closed to other accounts.
    vllm_state_dir: >-
      {{ lookup('ansible.builtin.env', 'XDG_CACHE_HOME') or '~/.cache' | expanduser | regex_replace('^/root/\.', '/var/')
      }}/fleetops-vllm/image/{{ inventory_hostname | urlencode }}
    vllm_install: beside
    vllm_router_host: null
    vllm_before_drain_tasks: null
    vllm_after_verify_tasks: null
    vllm_legacy_stop: null
    vllm_legacy_start: null
    vllm_prometheus_file: null
    vllm_export_release: null

- name: Export it
  ansible.builtin.import_playbook: export.yml
  vars: *on_the_controller
