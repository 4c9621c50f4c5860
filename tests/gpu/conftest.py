import pytest
import torch._dynamo  # before Ansible, beside whose sys.intern it does not load

from tests.support.gpu_node import Node, write_seeded_model


def pytest_runtest_setup():
    if not torch.cuda.is_available():
        pytest.skip(f"torch {torch.__version__} sees no GPU")


@pytest.fixture(scope="session")
def seeded_model(tmp_path_factory):
    return write_seeded_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def node(tmp_path_factory, seeded_model):
    """This machine, never deployed before. Each `node.deploy(...)` replaces the server of the one before."""
    node = Node(tmp_path_factory.mktemp("node"), seeded_model)
    yield node
    node.stop()
