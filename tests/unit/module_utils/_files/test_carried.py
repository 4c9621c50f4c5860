import os
from pathlib import Path

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._files import carried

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


@pytest.mark.parametrize(
    "code",
    [
        'found = os.path.join("/workspace", "NAME", "Q")',
        "found = Path('/workspace/') / 'NAME' / 'Q'",
        'found = "/workspace" + "/NAME/Q"',
        'found = Path("/workspace").joinpath("NAME/Q")',
        'TOP = "/workspace"\nfound = os.path.join(TOP, "NAME", "Q")',
        'TOP = "/workspace"\nfound = f"{TOP}/NAME/Q"',
        "TOP = Path('/workspace')\nfound = TOP / 'NAME/Q'",
    ],
)
@pytest.mark.parametrize(("name", "top"), [("engine", "/copy"), ("models", "/workspace")])
def test_a_path_in_pieces_goes_where_it_would_in_one(code, name, top):
    scope = {"os": os, "Path": Path}
    exec(MENTIONS.sub(b"/copy", carried._inlined(code.replace("NAME", name).encode(), MENTIONS)), scope)
    assert str(scope["found"]) == f"{top}/{name}/Q"


@pytest.mark.parametrize("text", ['["/workspace", "/opt"]', '{"top": "/workspace", "name": 1}', '("/workspace", ".")'])
def test_a_neighbour_in_a_list_is_no_piece(text):
    assert MENTIONS.search(text.encode())
