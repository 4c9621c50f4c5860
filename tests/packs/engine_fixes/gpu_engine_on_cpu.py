"""vLLM's GPU engine on a CPU, since its CPU engine has neither chunked prefill nor prefix caching.

The scheduler, block manager, GPU worker, model runner and XFormers backend are vLLM's own. Only the device and the
compiled ops are stand-ins. Everything here runs in a VllmProcess.
"""

import functools
import importlib
import importlib.util
import inspect

import torch

from tests.packs.engine_fixes.dense import dense_attention, read_cache, write_cache

PACK = "files.packs.engine_fixes.engine_fixes"
BLOCK = 16
CHUNK = 64
CACHING = {"enable_chunked_prefill": True, "enable_prefix_caching": True, "max_num_batched_tokens": CHUNK}


def engine_options(model, **options):
    return {
        "model": model,
        "device": "cuda",
        "dtype": "float32",
        "enforce_eager": True,
        "max_num_seqs": 4,
        "num_gpu_blocks_override": 256,
        "swap_space": 0,
        "guided_decoding_backend": "lm-format-enforcer",
        "disable_log_stats": True,
        **options,
    }


def start_engine(model, **options):
    from vllm import EngineArgs, LLMEngine

    install()
    return LLMEngine.from_engine_args(EngineArgs(**engine_options(model, **options)))


def start_server(model, *flags, **options):
    from vllm import AsyncEngineArgs, AsyncLLMEngine

    from tests.support.vllm_process import parse_server_args, serve

    install()
    engine = AsyncLLMEngine.from_engine_args(
        AsyncEngineArgs(**engine_options(model, **options), disable_log_requests=True)
    )
    argv = ["--model", model, "--served-model-name", "tiny", "--disable-log-requests", *flags]
    return serve(engine, parse_server_args(argv))


@functools.lru_cache(maxsize=None)
def install():
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)  # else it is inspected in a further process
    _lend_attention()
    _replace_ops()
    replace_device()


def _lend_attention():
    """An untouched tree cannot prefill here at all. With the pack's attention alone, it shows its other faults."""
    if importlib.util.find_spec("vllm.engine_fixes"):
        return
    prefill = importlib.import_module(f"{PACK}.prefill")
    optional_xformers = importlib.import_module(f"{PACK}.optional_xformers")
    optional_xformers.add_placeholders()
    from vllm.attention.backends import xformers

    prefill.bind_backend(xformers.XFormersImpl, optional_xformers.remove_placeholders())
    prefill.bind_cached_prefix(xformers.PagedAttention)


def _replace_ops():
    from vllm import _custom_ops as ops
    from vllm.model_executor.custom_op import CustomOp

    def decode(out, query, key_cache, value_cache, kv_heads, scale, tables, lengths, *_):
        for row, (table, length) in enumerate(zip(tables, lengths.tolist())):
            out[row] = dense_attention(query[row : row + 1], *read_cache(key_cache, value_cache, table, length), scale)

    def copy_blocks(key_caches, value_caches, pairs):
        for cache in key_caches + value_caches:
            cache[pairs[:, 1]] = cache[pairs[:, 0]]

    CustomOp.dispatch_forward = lambda self: self.forward_native
    ops.reshape_and_cache = lambda *args: write_cache(*args[:5])
    ops.paged_attention_v1 = decode
    ops.paged_attention_v2 = lambda out, sums, peaks, partial, *args: decode(out, *args)
    ops.copy_blocks = copy_blocks


def replace_device():
    import vllm.utils
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment, parallel_state
    from vllm.worker.model_runner import ModelRunner
    from vllm.worker.worker import Worker

    def init_device(self):
        self.device = self.model_runner.device = self.device_config.device = torch.device("cpu")
        self.device_config.device_type = "cpu"
        ranks = self.parallel_config.tensor_parallel_size
        if ranks == 1 and not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        init_distributed_environment(ranks, self.rank, self.distributed_init_method, self.local_rank, backend="gloo")
        ensure_model_parallel_initialized(ranks, 1)

    def all_reduce(self, tensor):
        torch.distributed.all_reduce(tensor, group=self.device_group)

    def profile(self):
        self.model_runner.profile_run()
        return 0, int(self.cache_config.swap_space_bytes // self.get_cache_block_size_bytes())

    # Without the decorator that leaves a dump in /tmp for each expected failure.
    ModelRunner.execute_model = torch.inference_mode()(inspect.unwrap(ModelRunner.execute_model))
    parallel_state.GroupCoordinator._all_reduce_in_place = all_reduce
    Worker.init_device = init_device
    Worker.determine_num_available_blocks = profile
    vllm.utils.cuda_device_count_stateless = lambda: 4
    vllm.utils.in_wsl = lambda: True  # its one switch for pinned memory
    vllm.utils.is_pin_memory_available.cache_clear()
    vllm.utils.DeviceMemoryProfiler.current_memory_usage = lambda self: 0
    torch.cuda.synchronize = lambda: None
