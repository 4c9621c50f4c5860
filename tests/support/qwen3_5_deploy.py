"""Deploys a seeded Qwen3.5 on this machine with deploy.yml, and compares the server with transformers 5.

As a program, `python -m tests.support.qwen3_5_deploy FOLDER RANKS` does so on the CPU, and prints the distance last.
It then takes the packs and flags of inventories/qwen3_6, and the transformers of the vendor's image.
"""

import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.gpu_node import ROOT, Node, seeded_prompt
from tests.support.qwen3_5_images import ask, chat, picture, write_seeing
from tests.support.qwen3_5_reference import EXPERTS, SMALL, Answer, Reference


def deployed_distance(reference, folder, model, args, packs=("qwen3_6",), **options):
    """The largest difference of a log-probability, for prompts alone, in a batch, with two choices and with images."""
    node, answers = Node(folder, model), []
    try:
        server = node.deploy(args, packs=packs, **options)
        ranks = args.get("tensor_parallel_size", 1)
        assert node.records("qwen3_5") == [{"experts": True, "delta_rule": True}] * ranks
        for lengths, body in [([1], {}), ([700, 2, 90], {}), ([700], {"n": 2, "temperature": 1.0, "seed": 1})]:
            prompts = [seeded_prompt(length, seed=length) for length in lengths]
            choices = server.complete(prompts, **body)["choices"]
            for prompt, choice in zip(prompts * body.get("n", 1), choices, strict=True):
                answers.append(Answer(prompt, choice["ids"], choice["top"]))
        for parts in [(picture(333, 97), "What is this?"), ("Compare", picture(701, 523), "with", picture(45, 130))]:
            answers += ask(server, reference, model, [chat(*parts)])
    finally:
        node.stop()
    return reference.distance(model, answers)


def main(folder, ranks):
    shipped = yaml.safe_load((ROOT / "inventories/qwen3_6/group_vars/gpu-nodes/main.yml").read_text())
    args = {**shipped["vllm_args"], "served_model_name": "seeded", "tensor_parallel_size": ranks}
    args.update(device="cpu", dtype="float32", max_model_len=2048, disable_frontend_multiprocessing=False)
    del args["enable_auto_tool_choice"], args["tool_call_parser"]  # their check needs trained weights
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        folder / "older",
        "transformers==4.51.3",
    ]
    subprocess.run(install, check=True)
    env = {"VLLM_CPU_KVCACHE_SPACE": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    env["PYTHONPATH"] = f"{folder / 'site'}:{folder / 'older'}"
    packs = ["cpu_backend", *shipped["vllm_packs"]]
    with Reference() as reference:
        model = write_seeing(reference, folder / "model", {**SMALL, **EXPERTS})
        print(deployed_distance(reference, folder, model, args, packs, env=env, vllm_toolchain="host"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
