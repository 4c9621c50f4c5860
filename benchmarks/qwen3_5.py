"""Qwen3.6-35B-A3B's shape, deployed by deploy.yml on this GPU and measured over HTTP: `python -m benchmarks.qwen3_5`.

The weights are generated in place, by vLLM's `--load-format dummy`. It needs 80 GB of GPU memory. The peer is the
stock vLLM of $STOCK_PYTHON.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable

import torch._dynamo  # noqa: F401 - before Ansible, beside whose sys.intern it does not load
import yaml

from tests.support import stock_node
from tests.support.gpu_node import PACKS, ROOT, Node, Server, seeded_prompt
from tests.support.qwen3_5_full_size import write_shape
from tests.support.qwen3_5_reference import Reference

SHORT, MEDIUM, LONG, TURN, BATCH = 128, 8192, 131072, 256, 16
FLAGS = {
    "load_format": "dummy",
    "max_model_len": LONG + 2 * TURN,
    "max_num_seqs": BATCH,
    "max_num_batched_tokens": 8192,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "gpu_memory_utilization": 0.95,
}
OUR_FLAGS = {
    **FLAGS,
    "max_seq_len_to_capture": FLAGS["max_model_len"],
    "num_gpu_blocks_override": 12288,
    "disable_log_requests": True,
    "disable_frontend_multiprocessing": False,
}
STOCK_FLAGS = {
    **FLAGS,
    "served_model_name": "seeded",
    "dtype": "bfloat16",
    "language_model_only": True,
    "gdn_prefill_backend": "triton",  # so that it needs no FlashInfer
}
SERVERS = ("graphs", "eager", "portable-eager", "stock")


def portable_pack(folder: Path) -> str:
    """A copy of hot_path for which nvcc builds the code that CoreX gets."""
    pack = shutil.copytree(ROOT / "files" / "packs" / "hot_path", folder / "hot_path", dirs_exist_ok=True)
    manifest = yaml.safe_load((pack / "pack.yml").read_text())
    (kernel,) = (kernel for kernel in manifest["kernels"] if kernel["name"] == "hot_path_cuda")
    kernel["flags"]["nvcc"].append("-DHOT_PATH_PORTABLE")
    (pack / "pack.yml").write_text(yaml.safe_dump(manifest))
    return str(pack)


def deploy(node: Node, name: str, **variables: Any) -> Server:
    variables["vllm_agreement"] = False  # such weights give all tokens nearly the same probability
    if name == "stock":
        stock: dict[str, Any] = {"vllm_python": os.environ[stock_node.OPTION], "vllm_install": "beside"}
        stock.update(vllm_args=STOCK_FLAGS, vllm_env=stock_node.ENV)
        return node.deploy(packs=(), **stock, **variables)
    packs = [portable_pack(node.folder) if (name, pack) == ("portable-eager", "hot_path") else pack for pack in PACKS]
    flags, env = {**OUR_FLAGS, "enforce_eager": name != "graphs"}, {"FLEETOPS_PAGED_ATTENTION_V2_THRESHOLD": "512"}
    return node.deploy(flags, env, (*packs, "qwen3_5"), **variables)


def measure(server: Server) -> dict[str, str]:
    def seconds(prompts: list[list[int]], tokens: int = 1) -> float:
        start = time.perf_counter()
        answer = server.post("/v1/completions", prompt=prompts, max_tokens=tokens, temperature=0, ignore_eos=True)
        assert answer["usage"]["completion_tokens"] == tokens * len(prompts)
        return time.perf_counter() - start

    def median(run: Callable[[int], float]) -> float:
        return statistics.median(map(run, range(3)))

    def rate(prompts: list[list[int]], tokens: int) -> str:
        """Without the time of the prompts."""
        seconds(prompts, 4)
        return f"{tokens * len(prompts) / median(lambda _: seconds(prompts, tokens + 1) - seconds(prompts)):.0f}"

    short, long = [seeded_prompt(SHORT, seed) for seed in range(BATCH)], seeded_prompt(LONG, seed=100)
    return {
        "One sequence, tokens a second": rate(short[:1], 256),
        f"{BATCH} sequences": rate(short, 128),
        f"First token after {MEDIUM} tokens, s": f"{median(lambda n: seconds([seeded_prompt(MEDIUM, 200 + n)])):.2f}",
        f"After {LONG}, the better of two": f"{min(seconds([seeded_prompt(LONG, seed=101)]), seconds([long])):.2f}",
        f"After {TURN} more": f"{median(lambda n: seconds([long + seeded_prompt(TURN, 300 + n)])):.2f}",
        f"One sequence at {LONG}, tokens a second": rate([long], 256),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SERVERS, nargs="+", default=SERVERS)
    options = parser.parse_args()
    if "stock" in options.only and stock_node.OPTION not in os.environ:
        parser.error(f"{stock_node.MISSING} Or choose the other servers with --only.")
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as work:
        model = Path(work, "model")
        with Reference() as reference:
            reference.run(write_shape, model)
        nodes = {name: Node(Path(work, name), model) for name in options.only}
        with ThreadPoolExecutor() as pool:  # builds the kernels side by side
            list(pool.map(lambda name: deploy(nodes[name], name, vllm_rehearse_only=True), set(nodes) - {"stock"}))
        for name, node in nodes.items():
            try:
                server = deploy(node, name)
                print(
                    f"{name} runs hot_path's", {record["variant"] for record in node.records("hot_path")} or "nothing"
                )
                results[name] = measure(server)
            finally:
                node.stop()
            print(f"{name}: {results[name]}", flush=True)
    print("| |", " | ".join(results), "|")
    for figure in results[options.only[0]]:
        print(f"| {figure} |", " | ".join(found[figure] for found in results.values()), "|")


if __name__ == "__main__":
    main()
