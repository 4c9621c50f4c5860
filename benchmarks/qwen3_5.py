"""Qwen3.6-35B-A3B's shape, deployed by deploy.yml on this GPU, in float16: `python -m benchmarks.qwen3_5`.

The weights are generated in place, by vLLM's `--load-format dummy`. It needs 80 GB of GPU memory.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, Callable

import torch

from benchmarks.gpu_timing import copy_bandwidth
from tests.support.gpu_node import PACKS, Node, Server, seeded_prompt, write_tokenizer
from tests.support.qwen3_5_reference import Reference
from tests.support.vllm_process import VllmProcess

CONTEXT, SHORT_PROMPT, BATCH = 131072 + 16, 128, 16
FLAGS = {
    "load_format": "dummy",
    "max_model_len": CONTEXT,
    "max_seq_len_to_capture": CONTEXT,
    "max_num_seqs": BATCH,
    "max_num_batched_tokens": 8192,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "enforce_eager": False,
    "gpu_memory_utilization": 0.95,
    "num_gpu_blocks_override": 12288,
    "disable_log_requests": True,
    "disable_frontend_multiprocessing": False,
}


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def seconds_per_token(generate: Callable[[int], Any], tokens: int) -> float:
    """The median of three, without the prompt's time."""
    generate(4)
    return statistics.median(
        (seconds(lambda: generate(tokens + 1)) - seconds(lambda: generate(1))) / tokens for _ in range(3)
    )


def write_model(folder: Path, settings: dict[str, Any]) -> int:
    """In the reference's process, whose defaults are this model's shape. Returns the bytes read for each token."""
    import transformers

    config = transformers.Qwen3_5MoeTextConfig(max_position_embeddings=262144, eos_token_id=0, **settings)
    config.architectures = ["Qwen3_5MoeForCausalLM"]
    config.save_pretrained(folder)
    write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary.update({f"<{number}>": number for number in range(len(vocabulary), config.vocab_size)})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with torch.device("meta"):
        weights = dict(transformers.Qwen3_5MoeForCausalLM(config).named_parameters())
    del weights["model.embed_tokens.weight"]  # one row
    chosen = config.num_experts_per_tok / config.num_experts
    return int(2 * sum(weight.numel() * (chosen if ".experts." in name else 1) for name, weight in weights.items()))


def time_transformers(folder: Path) -> float:
    """In the reference's process: seconds for a token of `generate`, with its default settings."""
    import transformers

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
    prompt = torch.tensor([seeded_prompt(SHORT_PROMPT)], device=model.device)
    return seconds_per_token(lambda n: model.generate(prompt, min_new_tokens=n, max_new_tokens=n).tolist(), 32)


def complete(server: Server, prompts: list[list[int]], tokens: int) -> Any:
    usage = server.post("/v1/completions", prompt=prompts, max_tokens=tokens, temperature=0, ignore_eos=True)["usage"]
    assert usage["completion_tokens"] == tokens * len(prompts)
    return usage


def time_server(server: Server, lengths: list[int]) -> float:
    """Prints the other figures, and returns the seconds for a token of one sequence."""
    prompts = [seeded_prompt(SHORT_PROMPT, seed) for seed in range(BATCH)]
    alone = seconds_per_token(lambda tokens: complete(server, prompts[:1], tokens), 256)
    print(f"One sequence: {1 / alone:.1f} tokens a second")
    together = seconds_per_token(lambda tokens: complete(server, prompts, tokens), 128)
    print(f"{BATCH} sequences: {BATCH / together:.0f} tokens a second")
    complete(server, [seeded_prompt(lengths[0], seed=-1)], 1)  # warms up
    for length in lengths:
        prompt = seeded_prompt(length, seed=length)
        for _ in range(2):
            start = time.perf_counter()
            cached = complete(server, [prompt], 1)["prompt_tokens_details"]["cached_tokens"]
            print(f"First token after {length} tokens, {cached} of them cached: {time.perf_counter() - start:.3f} s")
        deep = seconds_per_token(lambda tokens, prompt=prompt: complete(server, [prompt[:-128]], tokens), 128)
        print(f"One sequence at {length} tokens: {1 / deep:.1f} tokens a second")
    return alone


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as work:
        model = Path(work, "model")
        with Reference() as reference:  # each process gives the GPU's memory back when it ends
            read = reference.run(write_model, model, {})
            baseline = reference.run(time_transformers, model)
        print(f"transformers' generate: {1 / baseline:.1f} tokens a second")
        with VllmProcess(work) as process:
            bandwidth = process.run(copy_bandwidth, 10) * 1e6
        limit = bandwidth / read
        print(f"A copy moves {bandwidth / 1e9:.0f} GB/s and a token reads {read / 1e9:.2f} GB: {limit:.0f} a second")
        node = Node(Path(work), model)
        try:
            server = node.deploy(FLAGS, {"FLEETOPS_PAGED_ATTENTION_V2_THRESHOLD": "512"}, (*PACKS, "qwen3_5"))
            alone = time_server(server, [8192, 131072])
        finally:
            node.stop()
        print(
            f"One sequence decodes at {1 / alone / limit:.0%} of that limit, and {baseline / alone:.1f} times generate"
        )


if __name__ == "__main__":
    main()
