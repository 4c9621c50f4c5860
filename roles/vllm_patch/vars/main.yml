---
# The service's environment. vllm_env may be a list of `name` and `value`.
vllm_patch_env: >-
  {{ vllm_probe.node.env | combine(
       vllm_env if vllm_env is mapping
       else dict(vllm_env | map(attribute='name') | zip(vllm_env | map(attribute='value', default=''))),
       vllm_probe.command.env | default({})) }}
