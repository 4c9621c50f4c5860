---
format: 1
name: cpu_backend
description: Makes the stock vLLM 0.6.3 wheel run on a CPU.
requires:
  packages:
    vllm: "==0.6.3"
steps:
  - edit:
      path: vllm/platforms/__init__.py
      find: "\nif is_tpu:\n"
      replace: "\nis_cpu = True\nis_tpu = is_cuda = is_rocm = is_xpu = False\n\nif is_tpu:\n"
    why: >-
      vLLM picks the CPU platform only if its version string contains "cpu" and the machine has no accelerator.
      It can go with a wheel that was built for CPUs.
  - edit:
      path: vllm/utils.py
      find: 'return "cpu" in version("vllm")'
      replace: 'return bool(version("vllm"))'
    why: The executor and the attention backend are chosen by a second test of the same string.
  - edit:
      path: vllm/distributed/parallel_state.py
      find: "        elif input_.is_cpu:\n            import intel_extension_for_pytorch as ipex\n"
      replace: "        elif input_.is_cpu:\n"
    why: Tensor parallelism on a CPU imports Intel's extension. It can go where that is installed.
  - edit:
      path: vllm/distributed/parallel_state.py
      find: "ipex.distributed.all_reduce("
      replace: "torch.distributed.all_reduce("
    why: PyTorch's own sum takes its place. It can go with the previous step.
  - edit:
      path: vllm/engine/async_llm_engine.py
      find: "            params = await build_guided_decoding_logits_processor_async(\n"
      replace: |2
                    guide = params.guided_decoding
                    if guide.json_object or any(form is not None for form in (guide.json, guide.regex, guide.choice, guide.grammar)):
                        raise ValueError(
                            "On a CPU, this server cannot hold an answer to a form. Add the pack qwen3_parsers, "
                            "or start it without --disable-frontend-multiprocessing.")
                    params = await build_guided_decoding_logits_processor_async(
    why: >-
      This engine sends each step to another process, and a guide that cannot be pickled ends it.
      It can go when vLLM's guides stay in one process.
imports:
  - vllm.executor.cpu_executor
