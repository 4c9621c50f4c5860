"""A node that a script has patched, met without its originals."""

import pytest

from tests.support.pack_files import refusal, write_files
from tests.support.patch_node import Node, edit

FILES = {"vllm/__init__.py": "", **{f"vllm/m{number}.py": "OLD = 1\n" for number in range(40)}}
SCRIPT = "raise SystemExit('no anchor\\n' * 30)\n"


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("kind", ["edit", "script"])
@pytest.mark.parametrize("action", ["patch", "pins"])
def test_the_one_cause_is_named_and_no_step_is_blamed(tmp_path, python, has_record, kind, action):
    node = Node(tmp_path, python, FILES)
    patched = list(FILES)[1:]
    write_files(node.site, dict.fromkeys(patched, "NEW = 1\n"))
    if not has_record:
        (node.site / "vllm-1.0.dist-info/RECORD").unlink()
    steps = [edit(path, "OLD", "NEW") for path in patched] if kind == "edit" else [{"script": {"src": "s.py"}}]

    message = refusal(getattr(node, action), node.pack(*steps, files={"s.py": SCRIPT}))

    assert "vllm_originals" in message.splitlines()[1] and "and 37 more" in message
    assert len(message.splitlines()) <= 5 and "step" not in message


def test_whoever_trusts_the_files_is_told_which_step_fails(tmp_path, python):
    node = Node(tmp_path, python, FILES)
    write_files(node.site, {"vllm/m1.py": "NEW = 1\n"})
    assert "does not occur" in refusal(node.pins, node.pack(edit("vllm/m1.py", "OLD", "NEW")), trust_modified=True)
