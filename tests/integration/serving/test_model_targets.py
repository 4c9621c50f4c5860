"""Steps that change a file of the model: the server reads a view, and the folder is never written."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.pack_files import refusal, sha, write_files, write_pack
from tests.support.patch_node import delete, edit, put, snapshot
from tests.support.played_fleet import PlayedFleet

CONFIG = '{"chat_template": "old"}\n'
FIX = edit("model:tokenizer_config.json", "old", "new")
DIFF = """--- a/model:tokenizer_config.json
+++ b/model:tokenizer_config.json
@@ -1 +1 @@
-{"chat_template": "old"}
+{"chat_template": "new"}
"""


@pytest.fixture(autouse=True)
def model(node):
    return write_files(node.model, {"tokenizer_config.json": CONFIG, "notes/a.txt": "a\n", "notes/b.txt": "b\n"})


def pack(node, *steps, **keys):
    return str(write_pack(node.folder / "packs" / sha(repr((steps, keys)))[:8] / "fix", steps, **keys))


def view(node):
    (folder,) = node.state.glob("views/*/model/*")
    return folder


def served(host):
    argv = host.debug()["argv"]
    return Path(argv[argv.index("--model") + 1])


@pytest.mark.parametrize(
    ("step", "name", "expected"),
    [
        (FIX, "tokenizer_config.json", CONFIG.replace("old", "new")),
        ({"diff": {"src": "fix.patch"}}, "tokenizer_config.json", CONFIG.replace("old", "new")),
        (put("model:chat_template.jinja", "T"), "chat_template.jinja", "T"),
        ({"copy": {"src": "t.j2", "dest": "model:notes/"}}, "notes/t.j2", "plain"),
        ({"append": {"path": "model:notes/a.txt", "content": "more"}}, "notes/a.txt", "a\nmore"),
        (delete("model:notes/a.txt"), "notes/a.txt", None),
        (delete("model:notes"), "notes", None),
    ],
)
def test_each_kind_of_step_changes_the_view_alone(node, step, name, expected):
    before = snapshot(node.model)
    node.rehearse(pack(node, step, files={"fix.patch": DIFF, "t.j2": "plain"}))
    file = view(node) / name
    assert (file.read_text() if file.exists() else None) == expected
    assert (view(node) / "pytorch_model.bin").readlink() == node.model / "pytorch_model.bin"
    assert snapshot(node.model) == before


def test_a_hub_caches_links_are_not_written_through(node):
    blob = node.folder / "blob"
    (node.model / "tokenizer_config.json").rename(blob)
    (node.model / "tokenizer_config.json").symlink_to("../blob")
    node.rehearse(pack(node, FIX))
    assert "new" in (view(node) / "tokenizer_config.json").read_text()
    assert blob.read_text() == CONFIG


def test_check_mode_shows_the_change_and_leaves_nothing(node):
    assert node.predict(pack(node, FIX))["summary"].endswith(", 1 files")
    assert not node.state.exists()


@pytest.mark.parametrize(
    ("step", "keys", "variables", "expected"),
    [
        (FIX, {}, {"vllm_model": "org/name"}, "the model org/name is no folder on this node"),
        (put("model:../site/x.py", ""), {}, {}, "../site/x.py"),
        (edit("model:absent.json", "a", "b"), {}, {}, "model:absent.json does not exist"),
        (FIX, {"pins": {"model:tokenizer_config.json": "other"}}, {}, "Review the pack against this model"),
    ],
)
def test_what_does_not_apply_is_refused(node, step, keys, variables, expected):
    assert expected in refusal(node.deploy, pack(node, step, **keys), **variables)
    assert not node.state.exists()


@pytest.mark.parametrize(
    ("step", "expected"),
    [(edit("model:tokenizer_config.json", '"old"', "old"), "no valid JSON"), (delete("model:config.json"), "config")],
)
def test_a_model_that_the_packs_break_fails_its_rehearsal(node, step, expected):
    assert expected in refusal(node.deploy, pack(node, step))


@pytest.mark.slow
def test_the_pin_playbook_pins_a_file_of_the_model(fleet_of):
    fleet = fleet_of(1)
    write_files(fleet.hosts["node1"].model, {"tokenizer_config.json": CONFIG})
    fix = pack(fleet, FIX)
    run = fleet.run("pin", vllm_packs=[fix])
    assert run.status == 0, run.output
    assert Path(fix, "pins.sha256").read_text() == f"{sha(CONFIG)}  model:tokenizer_config.json\n"


@pytest.mark.slow
def test_a_template_fix_is_served_under_the_old_name_and_rolls_back(fleet_of):
    single = fleet_of(1, PlayedFleet)
    host = single.hosts["node1"]
    before = snapshot(write_files(host.model, {"tokenizer_config.json": CONFIG}))
    assert single.deploy(1).results == {"node1": "deployed"}
    template = str(host.model / "tokenizer_config.json")
    options = {"vllm_packs": [single.pack(1), pack(host, FIX)], "vllm_args": {"chat_template": template}}
    assert single.play("deploy", **options).results == {"node1": "deployed"}
    argv, folder = host.debug()["argv"], served(host)
    assert json.loads((folder / "tokenizer_config.json").read_text()) == {"chat_template": "new"}
    assert argv[argv.index("--served-model-name") + 1] == str(host.model)
    assert argv[argv.index("--chat-template") + 1] == str(folder / "tokenizer_config.json")
    assert single.play("deploy", **options).results == {"node1": "unchanged"}

    shutil.move(host.model / "pytorch_model.bin", host.model / "pytorch_model-2.bin")
    assert single.play("deploy", vllm_rehearse_only=True, **options).results == {"node1": "rehearsed"}
    shutil.move(host.model / "pytorch_model-2.bin", host.model / "pytorch_model.bin")

    assert single.play("rollback").results == {"node1": "restored"}
    assert served(host) == host.model
    single.play("remove")
    assert not host.state.exists()
    assert snapshot(host.model) == before
