"""A seeded checkpoint of Qwen3.6-35B-A3B's size, read from its files by real vLLM."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import pytest

from tests.packs.qwen3_5.engines import PACKS, Engine
from tests.support import qwen3_5_full_size
from tests.support.gpu_node import seeded_prompt
from tests.support.qwen3_5_reference import Reference
from tests.support.trees import patched_site
from tests.support.vllm_process import VllmProcess

OPTION = "FULL_SIZE_FOLDER"
MISSING = f"Set {OPTION} to a folder with 70 GB free. It takes a whole GPU of 80 GB."
FLAGS = {"dtype": "float16", "max_num_batched_tokens": 512, "enforce_eager": False, "enable_chunked_prefill": True}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(OPTION not in os.environ, reason=MISSING)]


def test_it_answers_as_transformers_does():
    with tempfile.TemporaryDirectory(dir=os.environ[OPTION]) as folder, Reference() as reference:
        size = reference.run(qwen3_5_full_size.write_checkpoint, Path(folder))
        with VllmProcess(patched_site(*PACKS)) as process:
            began = time.monotonic()
            engine = Engine(process, folder, **FLAGS)
            print(f"\nWith {size / 2**30:.1f} GiB of weights the engine started in {time.monotonic() - began:.0f} s")
            (answer,) = engine.generate(seeded_prompt(700), tokens=64)
        found, control = (reference.run(qwen3_5_full_size.distances, Path(folder), answer, n) for n in (None, 39))
    print(f"Over {len(found)} tokens: median {statistics.median(found):.6f}, largest {max(found):.6f}")
    print(f"With one layer spoiled in the reference: median {statistics.median(control):.6f}")
    assert size > 69e9
    assert statistics.median(found) < statistics.median(control) / 3
