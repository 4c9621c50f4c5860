"""Drives a real vLLM engine in a VllmProcess, step by step, from the process of the tests."""

import asyncio
import functools
import gc
import importlib
import itertools
import os
import tempfile
from types import SimpleNamespace
from unittest import mock

from tests.packs.engine_fixes.gpu_engine_on_cpu import engine_options, replace_device
from tests.support.qwen3_5_images import urls
from tests.support.qwen3_5_reference import Answer

PACKS = ("engine_fixes", "hot_path", "paged_attention_v2", "qwen3_parsers", "qwen3_5")

_driver = None


class Engine:
    """Has the methods of `Driver`. A process has one engine at a time."""

    def __init__(self, process, model, env=None, **options):
        self._process = process
        process.run(_start, model, env or {}, options)

    def __getattr__(self, method):
        return functools.partial(self._process.run, _call, method)


@functools.lru_cache(maxsize=None)
def prepare():
    """In the child. Without cpu_backend it is the GPU engine that runs, if need be on hot_path's CPU kernels."""
    import vllm.utils
    from vllm import ModelRegistry
    from vllm.hot_path.library import DEVICE
    from vllm.qwen3_5.model import Qwen35ForCausalLM
    from vllm.qwen3_5.registration import ARCHITECTURES
    from vllm.utils import is_cpu

    for architecture in ARCHITECTURES:  # else each is inspected in a further process
        ModelRegistry.register_model(architecture, Qwen35ForCausalLM)
    if DEVICE == "cpu" and not is_cpu():
        replace_device()
    # The ranks meet in a file, since PyTorch's store listens on every address.
    meeting = tempfile.TemporaryDirectory()
    vllm.utils.get_distributed_init_method = lambda *_: f"file://{meeting.name}/ranks"
    gc.freeze()  # vLLM collects garbage at each start, which would walk all that is imported
    return "cpu" if is_cpu() else "cuda"


def _start(model, env, options):
    global _driver
    _driver = None
    with mock.patch.dict(os.environ, env):
        _driver = Driver(model, options)


def _call(method, *args, **kwargs):
    return getattr(_driver, method)(*args, **kwargs)


class Driver:
    def __init__(self, model, options):
        from vllm import EngineArgs, LLMEngine

        options = dict(options)
        overlap = options.pop("overlap_output", not options.get("enforce_eager", True))
        arguments = EngineArgs(**engine_options(model, **{"device": prepare(), "max_model_len": 1024, **options}))
        config = arguments.create_engine_config()
        config.model_config.use_async_output_proc = overlap  # vLLM turns it on only beside CUDA graphs
        executor = LLMEngine._get_executor_cls(config)
        self._engine = LLMEngine(**config.to_dict(), executor_class=executor, log_stats=False)
        self._ids = map(str, itertools.count())
        self._results, self._images, self._counter = {}, {}, None

    def submit(self, prompt, tokens=4, **options):
        """The prompt is a list of tokens, or of chat messages."""
        from vllm import SamplingParams

        request = next(self._ids)
        options = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "logprobs": 5, **options}
        inputs = {"prompt_token_ids": prompt}
        if isinstance(prompt[0], dict):
            self._images[request], inputs = urls(prompt), self._chat([dict(message) for message in prompt])
        self._engine.add_request(request, inputs, SamplingParams(**options))
        return request

    def _chat(self, messages):
        from vllm.qwen3_5.media import Media

        tokenizer = self._engine.get_tokenizer()
        media = Media(SimpleNamespace(messages=messages), self._engine.model_config, tokenizer)
        asyncio.run(media.take())
        prompt, pictures = media.place(tokenizer.apply_chat_template(messages))
        return {"prompt_token_ids": prompt, "multi_modal_data": pictures}

    def count_pictures(self):
        """How often the tower has run since the last call."""
        tower = self._engine.model_executor.driver_worker.model_runner.model.tower
        last, self._counter = self._counter, mock.Mock(return_value=None)
        tower.register_forward_hook(self._counter)
        return last and last.call_count

    def count_inputs(self):
        """How many inputs vLLM's model runner has made since the last call."""
        runner = self._engine.model_executor.driver_worker.model_runner
        last = runner._builder_cls
        runner._builder_cls = mock.Mock(wraps=type(runner)._builder_cls)
        return getattr(last, "call_count", None)

    def count_steps_ahead(self):
        """Since the last call."""
        from vllm.qwen3_5 import model

        last, model.Unread = model.Unread, mock.Mock(wraps=importlib.import_module("vllm.qwen3_5.ahead").Unread)
        return getattr(last, "call_count", None)

    def step(self, count=1):
        for _ in range(count):
            self._results.update({result.request_id: result for result in self._engine.step() if result.finished})

    def cancel(self, request):
        self._engine.abort_request(request)

    def finish(self):
        """An answer for each choice of each request that has ended since the last call, in order.

        A prompt's own log-probabilities come as one more answer, to its first token.
        """
        while self._engine.has_unfinished_requests():
            self.step()
        answers = []
        for request in sorted(self._results, key=int):
            result = self._results.pop(request)
            prompt, cached = list(result.prompt_token_ids), result.metrics.num_cached_tokens
            for out in result.outputs:
                images = self._images.get(request, ())
                answers.append(Answer(prompt, list(out.token_ids), _plain(out.logprobs or ()), cached, images))
            if result.prompt_logprobs:
                answers.append(Answer(prompt[:1], prompt[1:], _plain(result.prompt_logprobs[1:]), cached))
        return answers

    def generate(self, *prompts, **options):
        for prompt in prompts:
            self.submit(prompt, **options)
        return self.finish()

    def census(self):
        scheduler, worker = self._engine.scheduler[0], self._engine.model_executor.driver_worker
        return {
            "preemptions": scheduler.num_cumulative_preemption,
            "unfinished": scheduler.get_num_unfinished_seq_groups(),
            "swapped": len(scheduler.swapped),
            "free_slots": len(scheduler._free_slots),
            "parked": len(worker.model_runner.model.states._parked),
            "kv_caches": len(worker.kv_cache[0]),
            "block_bytes": worker.get_cache_block_size_bytes(),
        }

    def stop(self):
        """Ends the other ranks."""
        executor = self._engine.model_executor
        executor.stop_remote_worker_execution_loop()
        executor.shutdown()


def _plain(steps):
    return [{token: entry.logprob for token, entry in step.items()} for step in steps]
