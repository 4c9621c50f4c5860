---
- name: Tell HAProxy to send this node no new requests
  ansible.builtin.command:
    argv: [socat, stdio, "{{ haproxy_socket | default('/run/haproxy/admin.sock') }}"]
    stdin: set server vllm/{{ inventory_hostname }} state maint
  delegate_to: "{{ haproxy_host }}"
  become: true
  register: haproxy_reply
  changed_when: true
  # HAProxy answers only to complain.
  failed_when: haproxy_reply.rc != 0 or haproxy_reply.stdout | trim != ''
