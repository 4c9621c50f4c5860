---
format: 1
name: wrapping_silu
description: A kernel that is right on its self-test's narrow rows, and wrong on a model's.
requires:
  packs: [hot_path]
steps:
  - copy: {src: wrapping_silu.py, dest: vllm/wrapping_silu.py}
  - append:
      path: vllm/_custom_ops.py
      content: |
        from vllm.wrapping_silu import silu_and_mul  # noqa
kernels:
  - name: wrapping_silu
    dest: vllm/libwrapping_silu.so
    sources: [silu.cpp]
    load: library
    exports: [silu_and_mul]
    self_test: vllm.wrapping_silu
imports: [vllm._custom_ops]
