"""The demo's engine with hot_path's CPU kernels against the same engine with the PyTorch reference ops.

.local/vendor/venv/bin/python -m benchmarks.cpu_kernels
"""

from __future__ import annotations

import argparse
import importlib
import os
import statistics
import sys
import time

from tests.support.trees import patched_site
from tools.layout import MODEL

WORKLOADS = ((1, 32), (1, 1024), (8, 128))  # sequences, and the tokens in each prompt; one step prefills them all
NEW_TOKENS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    os.environ.update(
        VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_CPU_KVCACHE_SPACE="1"
    )
    site = os.environ["PYTHONPATH"] = str(patched_site("cpu_backend", "hot_path", "paged_attention_v2"))
    sys.path.insert(0, site)
    vllm, bound = importlib.import_module("vllm"), importlib.import_module("vllm._custom_ops")
    sides = [importlib.import_module(f"vllm.hot_path.{name}") for name in ("ops", "reference")]
    engine = vllm.LLM(str(MODEL), device="cpu", dtype="float32", max_model_len=2048, disable_async_output_proc=True)
    greedy = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)

    print("| sequences | prompt tokens | kernels, tokens/s | reference, tokens/s | ratio |")
    for sequences, length in WORKLOADS:
        prompts = [{"prompt_token_ids": list(range(100 + i, 100 + i + length))} for i in range(sequences)]
        rates: list[list[float]] = [[], []]
        for _ in range(rounds):  # in turns, so that other load on the machine reaches both
            for side, measured in zip(sides, rates):
                vars(bound).update({name: getattr(side, name) for name in bound.HOT_PATH_RECORD["ops"]})
                answers = engine.generate(prompts, greedy, use_tqdm=False)
                seconds = time.time() - min(answer.metrics.first_token_time for answer in answers)
                measured.append(sequences * (NEW_TOKENS - 1) / seconds)
        ours, theirs = map(statistics.median, rates)
        ratio = statistics.median(a / b for a, b in zip(*rates))
        print(f"| {sequences} | {length} | {ours:.1f} | {theirs:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
