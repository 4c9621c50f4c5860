"""The current vLLM with models that pool, transcribe or hear: the default checks suit them."""

import subprocess
import sys

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError

from tests.support import altered_current
from tests.support.current_vllm import CurrentVllm
from tools.layout import LOCAL

DOWNLOAD = """
import sys
from huggingface_hub import snapshot_download
snapshot_download(sys.argv[1], local_dir=sys.argv[2], allow_patterns=["*.json", "*.txt", "model.safetensors"])
"""
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# No small classifier that vLLM loads is at hand, so the reranker gets a second class.
TWO_CLASSES = """
import sys, torch, transformers
model = transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[1])
head = model.classifier
head.weight, head.bias = (torch.nn.Parameter(torch.cat([each, -each]) / 8) for each in (head.weight, head.bias))
model.config.num_labels = 2
model.save_pretrained(sys.argv[2])
transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""
SOUND = ["soundfile==0.14.0", "av==18.1.1", "cffi==2.1.1", "pycparser==3.12"]  # which the runtimes' locks leave out


@pytest.fixture
def node(tmp_path):
    node = CurrentVllm(tmp_path)
    yield node
    node.close()


def downloaded(node, name):
    subprocess.run([node.python, "-c", DOWNLOAD, name, LOCAL / "models" / name], check=True)
    return LOCAL / "models" / name


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param(EMBEDDER, {}, id="embeds"),
        pytest.param(EMBEDDER, {"pooler_config": {"task": "token_embed"}}, id="tokens"),
        pytest.param(RERANKER, {}, id="reranks"),
    ],
)
def test_the_numbers_of_a_server_that_pools_are_kept_and_compared(node, name, flags):
    node.started(downloaded(node, name), max_model_len=256, **flags)
    found = node.play("verify")["agreement"]
    print(name, flags, found)
    assert found["matches"] == ["this release when it was deployed"] and "fixed texts" in found["sizes"]


def test_a_classifier_is_compared_by_its_scores(node, tmp_path):
    subprocess.run([node.python, "-c", TWO_CLASSES, downloaded(node, RERANKER), tmp_path / "classifier"], check=True)
    node.started(tmp_path / "classifier", max_model_len=256)
    assert node.post("/classify", {"input": "Hello"})[1]["data"][0]["num_classes"] == 2
    assert node.play("verify")["agreement"]["matches"] == ["this release when it was deployed"]


def add_sound(node, tmp_path):
    pip = [sys.executable, "-m", "pip", "--python", node.python, "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", tmp_path / "sound", *SOUND], check=True)
    node.env["PYTHONPATH"] += f":{tmp_path / 'sound'}"


def test_a_server_that_only_transcribes_is_deployed(node, tmp_path):
    add_sound(node, tmp_path)
    node.started(downloaded(node, "openai/whisper-tiny"), max_model_len=448)
    assert node.last["agreement"]["works"] == ["transcripts"]


def test_a_chat_takes_audio_even_in_a_short_context_and_must_go_on_to(node, tmp_path):
    model, switch = altered_current.seeded(node.python, "audio", tmp_path / "seeded"), tmp_path / "alteration"
    add_sound(node, tmp_path)
    switch.write_text("")
    node.env.update(ALTERATION=str(switch), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    node.variables["vllm_checks"] = altered_current.SEEDED_CHECKS
    node.started(model, altered_current.pack(tmp_path, node.site), max_model_len=256, **altered_current.TOOLS)
    print(node.last)
    assert {"audio", "the tool parser"} <= set(node.last["agreement"]["works"])
    assert "max_model_len is too small" in node.last["summary"]

    switch.write_text("media_dropped")
    with pytest.raises(FleetError, match=r"Check audio failed.* tokens with it and without") as lost:
        node.play("verify")
    print(lost.value)
