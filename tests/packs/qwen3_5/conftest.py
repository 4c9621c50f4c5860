import pytest

from tests.packs.qwen3_5.engines import PACKS
from tests.support.qwen3_5_images import write_seeing
from tests.support.qwen3_5_reference import EXPERTS, SMALL, Reference
from tests.support.trees import patched_site
from tests.support.vllm_process import VllmProcess


@pytest.fixture(scope="session")
def reference():
    with Reference() as process:
        yield process


@pytest.fixture(scope="session")
def patched():
    with VllmProcess(patched_site(*PACKS)) as process:
        yield process


@pytest.fixture(scope="session")
def model(reference, tmp_path_factory):
    return reference.write(tmp_path_factory.mktemp("experts"), {**SMALL, **EXPERTS})


@pytest.fixture(scope="session")
def seeing(reference, tmp_path_factory):
    return write_seeing(reference, tmp_path_factory.mktemp("seeing"), {**SMALL, **EXPERTS})


@pytest.fixture
def matching(reference, model):
    """Returns the answers that it is given, once transformers has agreed with each log-probability."""

    def check(answers, model=model):
        assert reference.distance(model, answers) < 1e-3
        return answers

    return check
