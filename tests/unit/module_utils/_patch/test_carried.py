import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._patch import carried

MENTIONS = carried._mentions({"kind": "shell", "at": "/workspace/"}, ["engine"])


@pytest.mark.parametrize(
    "text",
    ['"/workspace"', "f'/workspace/engine/{name}.so'", "-I/workspace/engine", "P=/workspace:$P", "/workspace\r\n"],
)
def test_a_path_into_the_payload_is_moved(text):
    assert MENTIONS.sub(b"/copy", text.encode()).decode() == text.replace("/workspace", "/copy")


@pytest.mark.parametrize(
    "text",
    ["/workspace/models", "/workspace/engine2", "/workspace/engine.log", '"/a/workspace"', "{top}/workspace/engine"],
)
def test_any_other_path_stays(text):
    assert not MENTIONS.search(text.encode())
