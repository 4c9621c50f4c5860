---
- name: Restart the router
  ansible.builtin.systemd_service:
    name: vllm-router
    state: restarted
  delegate_to: "{{ vllm_router_host }}"

- name: Ask the router for its workers
  ansible.builtin.uri:
    url: http://127.0.0.1:8080/list_workers
    headers:
      Authorization: Bearer {{ vllm_api_key }}
  delegate_to: "{{ vllm_router_host }}"
  register: listed
  failed_when: listed.json.urls | length != 1 or vllm_address in listed.json.urls[0]
