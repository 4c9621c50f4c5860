import pytest

from tests.support.trees import patched_site
from tests.support.vllm_process import VllmProcess, untouched_process
from tools.layout import MODEL


@pytest.fixture(scope="session")
def patched():
    with VllmProcess(patched_site("engine_fixes", "qwen3_parsers")) as process:
        yield process


@pytest.fixture(scope="session")
def untouched():
    return untouched_process()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A seeded two-layer Llama, with weights large enough that its output depends on the whole context."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=2048,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)
