---
- name: Tell HAProxy that this node is healthy and may have requests again
  ansible.builtin.command:
    argv: [socat, stdio, "{{ haproxy_socket | default('/run/haproxy/admin.sock') }}"]
    # The node was just verified. Waiting for HAProxy's own checks would let the next node leave before this one is back.
    stdin: set server vllm/{{ inventory_hostname }} state ready; set server vllm/{{ inventory_hostname }} health up
  delegate_to: "{{ haproxy_host }}"
  become: true
  register: haproxy_reply
  changed_when: true
  # HAProxy answers only to complain.
  failed_when: haproxy_reply.rc != 0 or haproxy_reply.stdout | trim != ''
