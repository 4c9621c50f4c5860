---
format: 1
name: greeting
description: A hotfix whose effect a client can see.
steps:
  - edit:
      path: vllm/entrypoints/serve/engine/protocol.py
      find: 'owned_by: str = "vllm"'
      replace: 'owned_by: str = "the upgrade"'
