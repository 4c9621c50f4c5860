"""The script step."""

import os

import pytest

from tests.support.pack_files import refusal, sha, write_files
from tests.support.patch_node import edit, install, snapshot

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick", "either_way")]

UTILS = """
import importlib.util, pathlib
def root(name):
    return pathlib.Path(importlib.util.find_spec(name).origin).resolve().parent
def change(file, old, new):
    file.write_text(file.read_text().replace(old, new))
"""


def script(node, body, *before, step=None, **keys):
    files = {"s/fix.py": f"import os, subprocess, sys\nfrom utils import *\n{body}", "s/utils.py": UTILS}
    return node.pack(
        *before, {"script": {"src": "s/fix.py", "needs": ["utils.py"], **(step or {})}}, files=files, **keys
    )


def test_a_script_sees_earlier_steps_and_its_changes_are_the_result(node):
    before = node.snapshot()
    body = "r = root('vllm'); change(r / 'a.py', '2', '3'); (r / 'b.py').rename(r / 'core/moved.py')"
    pack = script(node, body, edit("vllm/a.py", "1", "2"))
    assert len(node.patch(pack, check=True)["changes"]) == 3 and node.snapshot() == before
    node.patch(pack)
    assert (node.read("vllm/a.py"), node.read("vllm/core/moved.py")) == ("A = 3\n", "B = 1\n")
    node.patch()
    assert node.snapshot() == before


def test_what_a_script_changes_needs_a_pin(node):
    assert sha("A = 1\n") in refusal(node.patch, script(node, "change(root('vllm') / 'a.py', '1', '2')", pins={}))


def test_a_result_is_reused_until_an_input_changes(node):
    pack = script(node, "r = root('vllm'); (r / 'n').write_text((r / 'b.py').read_text() + os.urandom(8).hex())")
    assert node.patch(pack)["changed"] and not node.patch(pack)["changed"]
    install(node.site, "vllm", "1.0", {**node.files, "vllm/b.py": "B = 2\n"})
    node.patch(pack)
    assert node.read("vllm/n").startswith("B = 2\n")


def test_a_script_gets_its_args_and_env(node):
    body = "(root('vllm') / 'n').write_text(repr([*sys.argv[1:], os.environ['MODE']]))"
    node.patch(script(node, body, step={"args": ["a b", 4, "", "$HOME"], "env": {"MODE": "fast"}}))
    assert node.read("vllm/n") == "['a b', '4', '', '$HOME', 'fast']"


@pytest.mark.parametrize("check", [False, True])
def test_a_write_that_the_release_would_lack_is_refused(node, check, nothing_is_scratch):
    model = write_files(node.folder / "model", {"tokenizer_config.json": "{}"})
    before = snapshot(model)
    body = f"os.system('echo x >{model}/tokenizer_config.json'); (root('vllm') / 'n').touch()"
    message = refusal(node.patch, script(node, body), check=check)
    assert f"wrote {model}/tokenizer_config.json, outside" in message and snapshot(model) == before


@pytest.mark.parametrize(
    "read",
    ["subprocess.check_output(['cat', r / 'b.py'], text=True)", "str((r / 'extra.py').exists())"],
    ids=["read by a child", "only looked for"],
)
def test_a_result_is_not_reused_for_a_root_that_differs(node, read):
    second = node.folder / "second"
    install(second, "vllm", "1.0", {**node.files, "vllm/b.py": "B = 22\n", "vllm/extra.py": ""})
    node.path.append(second)
    pack = script(node, f"r = root('vllm'); (r / 'n').write_text({read})")
    node.patch(pack)
    assert (node.read("vllm/n"), (second / "vllm/n").read_text()) in [("B = 1\n", "B = 22\n"), ("False", "True")]
    assert not node.patch(pack)["changed"]


def test_a_script_may_reach_for_a_package_that_the_step_does_not_name(node):
    install(node.site, "other", "1", {"other/__init__.py": ""})
    node.patch(script(node, "(root('other') / 'n.py').write_text('n')"))
    assert node.read("other/n.py") == "n"
    node.patch()
    assert not (node.site / "other/n.py").exists()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("print('anchor not found')", "anchor not found"),
        ("change(root('vllm') / 'a.py', 'absent', '')", "changed nothing"),
        ("change(root('vllm') / 'a.py', '1', '2'); sys.exit(3)", "exited with 3"),
        ("change(root('vllm') / 'a.py', '1', '2'); os.abort()", "killed by signal"),
        ("def", "SyntaxError"),
        ("(root('vllm') / 'link').symlink_to('absent.py')", "leads to no file"),
        ("os.mkfifo(root('vllm') / 'pipe')", "vllm/pipe"),
        ("os.system(f'echo x >> {LIVE}/a.py; rm -r {LIVE}/core; mkdir {LIVE}/d'); sys.exit(1)", "the script"),
    ],
)
def test_a_failing_script_leaves_the_live_tree_as_it_was(node, body, expected):
    if os.geteuid() == 0:
        os.chown(node.site / "vllm/a.py", 21, 22)
    before = node.snapshot()
    assert expected in refusal(node.patch, script(node, f"LIVE = {str(node.site / 'vllm')!r}\n{body}"))
    assert node.snapshot() == before and not node.state.exists()


def test_a_script_may_read_a_vendors_link(node):
    (node.site / "vllm/link.py").symlink_to("b.py")
    node.patch(script(node, "r = root('vllm'); (r / 'n').write_text((r / 'link.py').read_text())"))
    assert node.read("vllm/n") == "B = 1\n"


def test_a_failed_script_does_not_confuse_the_next(node):
    failing = script(node, "change(root('vllm') / 'a.py', '1', '2'); (root('vllm') / 'x').touch(); sys.exit(1)")
    sound = script(node, "change(root('vllm') / 'a.py', '1', '3'); assert not (root('vllm') / 'x').exists()")
    assert "Pack p1" not in refusal(node.patch, failing, sound)
