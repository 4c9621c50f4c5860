---
- name: Restart the router
  ansible.builtin.systemd_service:
    name: vllm-router
    state: restarted
  delegate_to: "{{ vllm_router_host }}"

- name: Ask the router for its servers
  ansible.builtin.uri:
    url: http://127.0.0.1:29000/metrics
    return_content: true
  delegate_to: "{{ vllm_router_host }}"
  register: listed
  failed_when: listed.content | regex_findall('server="(node.)_') | unique != ['node1', 'node2'] | difference([inventory_hostname])
