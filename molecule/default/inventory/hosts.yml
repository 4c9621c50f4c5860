---
# One endpoint on node3, in front of the current vLLM on node1 and 0.6.3 on node2.
current:
  hosts:
    node1:
servers:
  hosts:
    node[1:2]:
  vars:
    vllm_router_host: node3
    vllm_address: "{{ haproxy_address }}"
    vllm_max_slowdown: 100  # other stages share the cores
gpu-nodes:
  hosts:
    node3:
      vllm_router_listen: 0.0.0.0
