import pytest

from tests.support.trees import patched_site
from tests.support.vllm_process import VllmProcess


@pytest.fixture(scope="session")
def patched():
    with VllmProcess(patched_site("qwen3_parsers")) as process:
        yield process
