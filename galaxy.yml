---
namespace: fleetops
name: vllm
version: 0.3.0
readme: README.md
authors:
  - The fleetops.vllm maintainers
description: Patch a vendor's vLLM, build its kernels, serve it, prove that it answers, and roll back when it does not.
license:
  - Apache-2.0
tags: [application, linux, gpu, llm, vllm]
dependencies: {}
# Galaxy requires an address. Replace this placeholder before publishing.
repository: https://example.com/fleetops/vllm
# The build enters no folder that is named here. A * also matches slashes.
build_ignore:
  - .*
  - "*/.*"
  - "*.tar.gz"
  - venv*
  - comparisons
  - exports
  # Links back to the checkout.
  - collections
  - awx/playbooks/collections
  # For working in a checkout.
  - Makefile
  - ansible.cfg
  - bake.yml
  - compare.yml
  - deploy.yml
  - export.yml
  - image.yml
  - logs.yml
  - pin.yml
  - record.yml
  - remove.yml
  - restart.yml
  - start.yml
  - stop.yml
  - history.yml
  - rollback.yml
  - router.yml
  - status.yml
  - upgrade_check.yml
  - verify.yml
  - benchmarks
  - inventories/lab
  - molecule
  - pyproject.toml
  - tools
  # All tests but tests/sanity, which ansible-test reads in an installed copy.
  - tests/[!s]*
  - tests/s[!a]*
  - tests/sanity/*.py
