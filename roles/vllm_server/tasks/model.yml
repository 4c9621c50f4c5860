---
- name: Get the model from its source
  fleetops.vllm.model:
    step: list
  delegate_to: "{{ vllm_model_source.host | default(inventory_hostname) }}"

- name: See what the node lacks of the model
  fleetops.vllm.model:
    step: ask
  register: vllm_server_model

- name: Get that from the host that has the model
  fleetops.vllm.model:
    step: pull
  delegate_to: "{{ vllm_model_source.host | default(inventory_hostname) }}"
  when: vllm_model_source.host is defined

- name: Offer the model to the nodes that lack it
  fleetops.vllm.model:
    step: offer

- name: Bring the model to the node
  fleetops.vllm.model:
    step: send

- name: End the transfers
  fleetops.vllm.model:
    step: close
