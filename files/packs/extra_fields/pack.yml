---
format: 1
name: extra_fields
description: Makes vLLM 0.6.3 pass over request fields that it does not know, such as those that vllm-router adds.
requires:
  packages:
    vllm: "==0.6.3"
steps:
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: '    model_config = ConfigDict(extra="forbid")'
      replace: '    model_config = ConfigDict(extra="ignore")'
    why: >-
      vllm-router adds fields such as no_stop_trim to each completion, and the server answers 400.
      It can go with a vLLM that accepts unknown fields itself.
imports:
  - vllm.entrypoints.openai.protocol
