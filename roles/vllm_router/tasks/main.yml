---
- name: Set the router up
  when: vllm_router_state != 'absent'
  block:
    - name: See that the router can run here
      fleetops.vllm.router:
        step: check
      register: vllm_router_checked

    - name: Install HAProxy
      when: vllm_router_checked.lacks_haproxy and not ansible_check_mode
      block:
        - name: Install the distribution's package
          ansible.builtin.package:
            name: haproxy
            update_cache: true

        - name: Stop the idle service that the package has started
          ansible.builtin.systemd_service:
            name: haproxy
            state: stopped
            enabled: false

    - name: Read the certificates of the servers that have TLS
      fleetops.vllm.router:
        step: locate
        server: "{{ item }}"
      delegate_to: "{{ item | default(inventory_hostname) }}"
      loop: "{{ vllm_router_checked.secured | default([]) }}"
      register: vllm_router_located
      failed_when: false # the next task names a server that it cannot use

    - name: Configure the router, and see that it answers
      fleetops.vllm.router:
        step: present
        servers: "{{ vllm_router_located.results | default([]) }}"

- name: Remove the router
  fleetops.vllm.router:
    step: absent
  when: vllm_router_state == 'absent'
