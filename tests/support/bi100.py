"""A small checkout with the names and habits of the one that bi100_qwen36 installs, and the image that it expects.

An override is vLLM's own file and one more line, so the patched vLLM still works.
"""

import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from tools.layout import VENDOR_SITE

from .pack_files import sha, write_files
from .patch_node import install, write_wheel

FILES = Path(__file__).with_name("bi100_files")
PREBUILT = "qwen3_6_scripts/prebuilt/corex-3.2.3-ivcore10"
PINNED = ("corex_gdn_decode", "corex_moe_routed")
UNLISTED = "corex_experiment"

CORE_OVERRIDES = (
    *("core/evictor_v2.py", "core/block_manager_v2.py", "sampling_params.py"),
    *("core/block/cpu_kv_content_cache.py", "core/block/cpu_gpu_block_allocator.py"),
    *("core/block/prefix_caching_block.py", "core/block/block_table.py"),
    *("model_executor/sampling_metadata.py", "model_executor/layers/sampler.py"),
)
# These lie flat in qwen3_6_scripts/.
OVERRIDES = (
    *("bi100_env.py", "bi100_profile.py", "block_major_kv_cache.py", "gdn_prefix.py", "sequence.py", "_custom_ops.py"),
    *("attention/ops/paged_attn.py", "attention/ops/prefix_prefill.py", "core/scheduler.py"),
    *("model_executor/models/mamba_cache.py", "model_executor/models/qwen3_5.py", "model_executor/models/registry.py"),
    *("entrypoints/chat_utils.py", "entrypoints/openai/tool_parsers/qwen3coder_tool_parser.py"),
    *(f"entrypoints/openai/{name}.py" for name in ("protocol", "cli_args", "api_server")),
    *(f"entrypoints/openai/serving_{name}.py" for name in ("chat", "tokenization")),
)
CRLF = ("api_server.py", "protocol.py", "sampler.py")
# Each script's targets, with whoever must have been there before it.
SCRIPTS = {
    "corex_swap_blocks": {"vllm/_custom_ops.py": None},
    "block_major_cache_engine": {"vllm/worker/cache_engine.py": None},
    "worker_cache_transfer_order": {"vllm/worker/worker.py": None},
    "model_runner": {"vllm/worker/model_runner.py": None},
    "executor_startup_debug": {
        "vllm/executor/multiproc_gpu_executor.py": None,
        "vllm/executor/multiproc_worker_utils.py": None,
    },
    "worker_startup_profile_guard": {"vllm/worker/worker.py": "worker_cache_transfer_order"},
    "block_major_worker_capacity": {"vllm/worker/worker.py": "worker_startup_profile_guard"},
    "transformers_qwen3_5": {"transformers/models/__init__.py": "4.55.3"},
    "vllm_qwen3_5": {"vllm/model_executor/models/registry.py": None},
    "block_manager_cache_trace": {"vllm/core/block_manager_v2.py": "the override", "vllm/outputs.py": None},
    "xformers_sdpa_seq": {
        "vllm/attention/backends/xformers.py": None,
        "vllm/engine/arg_utils.py": None,
        "vllm/model_executor/layers/logits_processor.py": None,
        "vllm/model_executor/guided_decoding/outlines_decoding.py": None,
    },
    "xformers_profile": {"vllm/attention/backends/xformers.py": "xformers_sdpa_seq"},
    "vllm_tool_parser": {"vllm/entrypoints/openai/tool_parsers/__init__.py": None},
}
PLAIN = (
    *(f"qwen3_6_scripts/{name}/__init__.py" for name in ("qwen3_5", "qwen3_5_moe", "reasoning", "flash_qla_sm70")),
    *(f"qwen3_6_scripts/{name}/configuration_{name}.py" for name in ("qwen3_5", "qwen3_5_moe")),
    *(f"ex_engine/python/{name}.py" for name in ("__init__", "corex_gdn", "corex_moe", "corex_fa2", "ix_bridge")),
    *(f"ex_engine/python/{name}.py" for name in ("ix_unified", "corex_so_loader", "moe_fused_dispatch")),
    *("ex_engine/python/ex_topk_bridge.py", "ex_engine/python/notes.txt", "ex_engine/__init__.py"),
    *("ex_engine/csrc/ix_full_bridge.cpp", "ex_engine/csrc/moe_v055/align.cu", "qwen3_6_scripts/launch_server.py"),
)


def extension(name, code=""):
    source = f'#include "extension.h"\n{code}\nEXTENSION({name})\n'
    includes = [f"-I{folder}" for folder in (sysconfig.get_path("include"), FILES / "checkout/ex_engine/csrc")]
    with tempfile.NamedTemporaryFile() as binary:
        compile_c = ["g++", "-x", "c", "-shared", "-fPIC", *includes, "-", "-o", binary.name]
        subprocess.run(compile_c, input=source.encode(), check=True)
        return Path(binary.name).read_bytes()


def _override(relative):
    original = VENDOR_SITE / "vllm" / relative
    text = (original.read_bytes() if original.exists() else f"# {relative}\n".encode()) + b"# the override was here\n"
    return text.replace(b"\n", b"\r\n") if original.name in CRLF else text


def _transformers(version):
    return {
        "transformers/__init__.py": f'__version__ = "{version}"\n',
        "transformers/models/__init__.py": f"# {version} was here\n",
        f"transformers/models/only_in_{version.replace('.', '_')}.py": "",
    }


def write_checkout(folder):
    shutil.copytree(FILES / "checkout", folder, ignore=shutil.ignore_patterns("__pycache__"))
    files = {name: f"# {name}\n" for name in PLAIN}
    files.update({f"qwen3_6_scripts/vendor_overrides/vllm/{path}": _override(path) for path in CORE_OVERRIDES})
    files.update({f"qwen3_6_scripts/{Path(path).name}": _override(path) for path in OVERRIDES})
    for name, targets in SCRIPTS.items():
        calls = "".join(f"mark({target!r}, {name!r}, {after!r})\n" for target, after in targets.items())
        files[f"qwen3_6_scripts/patch_{name}.py"] = f"from patch_utils import mark\n\n{calls}"
    binaries = {f"{name}.so": extension(name) for name in PINNED}
    files.update({f"{PREBUILT}/{name}": binary for name, binary in binaries.items()})
    files[f"{PREBUILT}/SHA256SUMS"] = "".join(f"{sha(binary)}  {name}\n" for name, binary in binaries.items())
    files[f"{PREBUILT}/{UNLISTED}.so"] = "never installed"
    write_files(folder, files)
    write_wheel(folder / "qwen3_6_scripts/wheels", "transformers", "4.55.3", _transformers("4.55.3"))
    (folder / "dangling").symlink_to("/nowhere")
    return folder


def write_vendor_packages(corex_site, system_site):
    """What the vendor's image has beside vLLM."""
    library = extension("_C", "int ixformer_version(void) { return 1; }")
    install(corex_site, "ixformer", "0.4.0", {"ixformer/__init__.py": "from . import _C\n", "ixformer/_C.so": library})
    install(system_site, "transformers", "4.51.3", _transformers("4.51.3"))
