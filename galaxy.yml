---
namespace: fleetops
name: vllm
version: 0.1.0
readme: README.md
authors:
  - The fleetops.vllm maintainers
description: Patch a vendor's vLLM, build its kernels, serve it, prove that it answers, and roll back when it does not.
license:
  - Apache-2.0
tags: [application, linux, gpu, llm, vllm]
dependencies: {}
build_ignore:
  - .*
  - "*.tar.gz"
  - Makefile
  - ansible.cfg
  - benchmarks
  - collections
  - bake.yml
  - deploy.yml
  - pin.yml
  - remove.yml
  - rollback.yml
  - status.yml
  - verify.yml
  - inventories/demo
  - inventories/lab
  - molecule
  - pyproject.toml
  - tests
  - tools
