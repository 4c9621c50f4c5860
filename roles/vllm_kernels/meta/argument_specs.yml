---
argument_specs:
  main:
    short_description: Build the packs' kernels, each once for the whole fleet
    description: >-
      Fills each node's kernel cache for C(vllm_packs), so that a later deploy compiles nothing.
      It changes no installed file.
    options:
      vllm_toolchain:
        description: C(host), C(nvcc) or C(corex). The default follows the node's platform.
        type: str
      vllm_kernel_arch:
        description: >-
          The GPU architectures to build for, such as C(ivcore10) or C(sm_90), as a list or a string.
          The default is those of the node's GPUs.
        type: raw
      vllm_build_jobs:
        description: The most compilers to run at once. Cores and free memory cap it too.
        type: raw
