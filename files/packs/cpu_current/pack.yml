---
format: 1
name: cpu_current
description: Makes the stock vLLM 0.34, 0.35 or 0.36 wheel run on an x86 CPU, with nothing compiled.
requires:
  packages:
    vllm: ">=0.34,<0.37"
steps:
  - copy: {src: cpu_current, dest: vllm/cpu_current/}
  - edit:
      path: vllm/platforms/cpu.py
      find: "if cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:"
      replace: "if False:"
    why: On x86, vLLM insists on a build of Triton for CPUs that PyPI lacks. It can go where that is installed.
  - edit:
      path: vllm/platforms/cpu.py
      find: "return not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86"
      replace: "return True"
    why: Chooses the model runner that other CPUs use, which needs no Triton. It can go with the previous step.
  - edit:
      path: vllm/platforms/cpu.py
      find: "    def import_kernels(cls) -> None:\n"
      replace: "    def import_kernels(cls) -> None:\n        from vllm.cpu_current import bind\n\n        return bind()\n"
    why: The wheel's compiled ops are for GPUs, so ours take their place. It can go with a wheel that was built for CPUs.
  - edit:
      path: vllm/platforms/cpu.py
      find: "    dispatch_key: str = \"CPU\"\n"
      replace: "    dispatch_key: str = \"CPU\"\n    simple_compile_backend: str = \"eager\"\n"
    why: Otherwise the first request for log-probabilities runs a compiler for minutes.
  - edit:
      path: vllm/v1/sample/ops/topk_topp_sampler.py
      find: "        return apply_top_k_top_p_cpu(logits, k, p)\n"
      replace: "        return apply_top_k_top_p_pytorch(logits, k, p, allow_cpu_sync=True)\n"
    when: {vllm: ">=0.36"}
    why: The first request with top_k or top_p would call a compiled op. It can go with a wheel that was built for CPUs.
env:
  VLLM_TARGET_DEVICE: cpu
  VLLM_CPU_OMP_THREADS_BIND: nobind
  GLOO_SOCKET_IFNAME: lo
imports:
  - vllm.cpu_current
