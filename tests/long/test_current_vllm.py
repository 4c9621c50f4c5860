"""The current vLLM with models that do not generate, the version before it, and the demo."""

import os
import subprocess
import sys

import pytest

from tests.support.current_vllm import CurrentVllm
from tests.support.fleet import free_port
from tools import runtimes
from tools.layout import CHECKOUT, LOCAL, MODEL

DOWNLOAD = """
import sys
from huggingface_hub import snapshot_download
snapshot_download(sys.argv[1], local_dir=sys.argv[2], allow_patterns=["*.json", "*.txt", "model.safetensors"])
"""


@pytest.mark.parametrize(
    ("name", "check"),
    [("sentence-transformers/all-MiniLM-L6-v2", "embedding"), ("cross-encoder/ms-marco-MiniLM-L6-v2", "reranking")],
)
def test_a_model_that_does_not_generate_passes_the_check_that_suits_it(tmp_path, name, check):
    node, model = CurrentVllm(tmp_path), LOCAL / "models" / name
    subprocess.run([node.python, "-c", DOWNLOAD, name, model], check=True)
    try:
        assert node.started(model, max_model_len=256) == ["models", check, "api_key"]
        assert [node.post(path, {"input": "Hi"}, auth=False)[0] for path in ("/pooling", "/rerank")] == [401, 401]
    finally:
        node.close()


def test_the_version_before_serves_too(tmp_path):
    node = CurrentVllm(tmp_path, runtimes.SERIES[runtimes.SERIES.index(runtimes.CURRENT) - 1])
    try:
        assert "known_answer" in node.started(MODEL)
    finally:
        node.close()


def test_the_demo_answers(tmp_path):
    env = {**os.environ, "VLLM": "current", "DEMO_DIR": str(tmp_path), "DEMO_PORT": str(free_port())}

    def demo(verb):
        return subprocess.check_output([sys.executable, "-m", "tools.demo", verb], cwd=CHECKOUT, env=env, text=True)

    try:
        assert "Answer:   The capital of France is Paris." in demo("start")
    finally:
        assert "stopped" in demo("stop")
