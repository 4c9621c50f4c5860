"""After the first good deploy."""

import tarfile

from tests.support import bi100_lab as node
from tests.support.pack_files import sha

HONOR_HOST = {"vllm/entrypoints/listener.py", "vllm/entrypoints/openai/api_server.py"}
MODEL = "/models/SmolLM2-135M-Instruct"
EDIT = f"""
cp /workspace/ex_engine/python/ix_bridge.py {node.COREX_SITE}/vllm/gained.py
echo >>"$MODEL_DIR/config.json"
date >/tmp/note
"""


def test_systemd_runs_the_recommended_command_in_corexs_environment():
    server = node.server()
    assert int(node.ssh("systemctl show --value --property MainPID vllm")) == server["pid"]
    assert "--tensor-parallel-size 4" in " ".join(server["argv"])
    assert server["env"]["CUDA_VISIBLE_DEVICES"] == "4,5,6,7"
    assert server["env"]["LD_LIBRARY_PATH"].startswith("/usr/local/corex/lib64:")
    assert server["env"]["HOOK"].startswith("/var/lib/vllm-fleet/views/")


def test_the_files_are_the_scripts_with_honor_host_on_top():
    differing = node.installed_files().items() ^ node.as_found().items()
    assert {path for path, _ in differing} == HONOR_HOST


def test_the_script_ran_in_isolation():
    """Its compiler keeps a log on the node."""
    assert node.ssh(f"cat {node.COMPILER_LOG}") == b""


def test_an_edit_of_the_script_is_deployed_and_rolled_back():
    script, before = node.PAYLOAD / "qwen3_6_scripts/patch_ops.sh", node.installed_files()
    model, original = node.ssh(f"cat {MODEL}/config.json"), script.read_text()
    script.write_text(original + EDIT)
    run = node.playbook("deploy")
    script.write_text(original)

    assert run.results == {node.NODE: "deployed"}, run.output
    assert {path for path, _ in node.installed_files().items() ^ before.items()} == {"vllm/gained.py"}
    assert "not taken" not in " ".join(run.output.split())
    assert node.ssh(f"cat {node.server()['argv'][1]}/config.json") == model + b"\n"
    assert node.ssh(f"cat {MODEL}/config.json") == model

    run = node.playbook("rollback")
    assert run.status == 0, run.output
    assert node.installed_files() == before and node.server()["argv"][1] == MODEL


def test_rollback_returns_to_the_server_that_was_started_by_hand_once_it_may_be_open():
    before = node.server()["pid"]
    run = node.playbook("rollback")
    assert run.status != 0 and "vllm_allow_unauthenticated" in run.output and node.server()["pid"] == before

    run = node.playbook("rollback", vllm_allow_unauthenticated=True)
    assert run.status == 0, run.output
    assert node.installed_files() == node.as_found()
    assert "by-hand" in node.server()["argv"]


def test_remove_leaves_the_supplied_originals():
    run = node.playbook("remove")
    assert run.status == 0, run.output
    with tarfile.open(node.FOLDER / "originals.tar") as archive:
        originals = {member.name: sha(archive.extractfile(member).read()) for member in archive if member.isfile()}
    files = node.installed_files().items()
    assert {path: digest for path, digest in files if path.startswith(("vllm/", "ex_engine/"))} == originals
