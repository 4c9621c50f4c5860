#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: node_info
short_description: Report a node's GPUs, compilers and vLLM installs
version_added: 0.1.0
description:
  - Observes the node as the service's interpreter and environment see it. Imports neither vLLM nor torch.
  - A GPU tool that fails or hangs is reported in RV(node.gpu_error), and fails only the preflight.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
attributes:
  check_mode:
    description: Can run in check mode.
    support: full
    details: Only reads.
  diff_mode:
    description: Shows what it changes in diff mode.
    support: N/A
    details: Only reads.
options:
  python:
    description: The interpreter that runs vLLM. The default is the first C(python3) on the service's E(PATH).
    type: path
  env:
    description:
      - The service's environment, above the platform's defaults. A list of C(name) and C(value) is taken too.
      - E(COREX_HOME), E(CUDA_HOME) and E(CXX) in it name a CoreX folder, a CUDA toolkit and a C++ compiler.
    type: dict
    default: {}
  image:
    description: An image to observe in place of the node's install, as the role C(vllm_probe) passes it.
    type: dict
    version_added: 0.2.0
  gpu_timeout:
    description: Seconds that the GPUs' tool, such as C(ixsmi) or C(nvidia-smi), may take.
    type: float
    default: 20
  preflight:
    description:
      - Fail, with every reason, if the node has no vLLM, too little disk, or CoreX's Triton on a BI-V100.
      - With O(model), also if its folder is incomplete, or if the GPUs that O(args) needs are missing or sick.
      - With O(model) on a GPU, also if this vLLM needs Triton, and the node lacks a C compiler or C(Python.h).
    type: bool
    default: false
  model:
    description: For the preflight, the model's path on the node or its name on a hub.
    type: str
  args:
    description: For the preflight, the server's flags. Their names may have dashes or underscores.
    type: dict
    default: {}
  command:
    description:
      - A server's command line, as text or a list of words. It adds to O(python), O(env), O(model) and O(args).
      - With an empty text as O(model), the preflight passes over its model and flags.
    type: raw
    version_added: 0.2.0
  state_dir:
    description: For the preflight, the folder whose disk must have room for releases. It need not exist.
    type: path
    default: /var/lib/vllm-fleet
"""

EXAMPLES = r"""
- name: Look at the node
  fleetops.vllm.node_info:
  register: probe

- name: Show which vLLM the service imports, and whether it has a model
  ansible.builtin.debug:
    msg: "{{ probe.node.roots.vllm[0].path }}: {{ 'qwen3_5.py' in probe.node.roots.vllm[0].model_modules }}"

- name: Refuse a node that cannot serve the model on four GPUs
  fleetops.vllm.node_info:
    python: /usr/local/bin/python3
    env:
      CUDA_VISIBLE_DEVICES: 4,5,6,7
    preflight: true
    model: /models/example
    args:
      tensor_parallel_size: 4
"""

RETURN = r"""
command:
  description: The C(env) and the C(model) that O(command) gives.
  returned: success
  type: dict
env:
  description: The service's environment, with the platform's defaults and without its secrets.
  returned: success
  type: dict
node:
  description: The facts.
  returned: when the interpreter works, also if the preflight fails
  type: dict
  contains:
    platform:
      description:
        - V(corex) with C(ixsmi) or CoreX's compiler.
        - V(nvidia) with C(nvidia-smi), unless torch is a build for CPUs only.
        - V(amd) with C(rocm-smi) or C(amd-smi), on the same condition.
        - Otherwise V(cpu).
      type: str
    kind:
      description: Equal on nodes that need the same binaries.
      type: str
      sample: corex-ivcore10-5f0c2a91
    python:
      description: Its C(executable), C(version), C(path), C(abi), C(include), C(ext_suffix) and C(has_headers).
      type: dict
    env:
      description: The platform's defaults for the service's environment.
      type: dict
    machine:
      description: The CPU's C(arch), a digest of its C(cpu_features), and the C(libc).
      type: dict
    gpus:
      description:
        - Each has C(index), C(name), C(uuid), C(driver), C(arch), C(memory_total_mib), C(memory_used_mib),
          C(utilization_percent), C(temperature_c) and C(fault), which says why the card is sick.
        - What the vendor's tool does not report is null.
      type: list
      elements: dict
    gpu_error:
      description: Why the GPUs could not be listed, or null.
      type: str
    gpu_groups:
      description: The groups, other than root's, that own the GPUs' device files.
      type: list
      elements: str
    driver:
      description: The GPU driver's version, or null.
      type: str
    corex:
      description: CoreX's C(root), C(real_root), C(version) and C(libraries), the names of C(libcorex_*.so). Or null.
      type: dict
    packages:
      description: The versions of vllm, transformers, torch, triton and ixformer that the service imports, or null.
      type: dict
      sample: {vllm: 0.6.3+corex.3.2.3, transformers: 4.51.3, torch: 2.1.0+corex.3.2.3, triton: 2.3.1, ixformer: null}
    roots:
      description:
        - For each of those packages, every distinct install. The one that the service imports is first.
        - Each has C(path), C(spellings), C(site), C(version), C(dist_info) and C(active).
        - Those of vllm also have C(model_modules), the Python files in C(model_executor/models).
      type: dict
    torch:
      description: Its C(path), C(version), C(cxx11_abi) and C(cpu_only). Or null.
      type: dict
    toolchain:
      description: The toolchain that builds kernels by default, V(corex), V(nvcc) or V(host).
      type: str
    toolchains:
      description: The installed compilers by toolchain, each with C(path), C(version) and C(error).
      type: dict
    image:
      description: The id of O(image). The paths of RV(node.roots) are then those of a copy on the node.
      returned: with an image
      type: str
    ninja:
      description: The path of the ninja that a build would find, or null.
      type: str
    service_manager:
      description: V(systemd) if that is running, otherwise V(process).
      type: str
problems:
  description: The preflight's reasons to refuse.
  returned: when the preflight fails
  type: list
  elements: str
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.module import STATE_DIR, conclude
from ..module_utils._operations import preflight
from ..module_utils._runtime import images, runtime
from ..module_utils._store.store import Store


def probe(options: dict[str, Any]) -> dict[str, Any]:
    image = images.to_read(Store(options["state_dir"]), options["image"])
    facts = runtime.observe(options["python"], options["env"], image, options["gpu_timeout"])
    model, args = preflight.model_and_args(facts, options["model"], options["args"])
    if options["preflight"]:
        preflight.refuse_unready(facts, model, args, options["env"], options["state_dir"], image)
    return {"changed": False, "node": facts, "model": model}


def main() -> None:
    module = AnsibleModule(
        argument_spec={
            "python": {"type": "path"},
            "env": {"type": "dict", "default": {}},
            "image": {"type": "dict"},
            "gpu_timeout": {"type": "float", "default": 20},
            "preflight": {"type": "bool", "default": False},
            "model": {"type": "str"},
            "args": {"type": "dict", "default": {}},
            "command": {"type": "raw"},
            **STATE_DIR,
        },
        supports_check_mode=True,
    )
    conclude(module, lambda: probe(module.params))


if __name__ == "__main__":
    main()
