"""What a release needs of the checkout once it runs: a hook's imports, and a check's script."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.support import exports
from tests.support.fleet import FAKE_VLLM
from tests.support.pack_files import load, refusal, write_files, write_pack
from tests.support.patch_node import install, snapshot
from tests.support.played_fleet import PlayedFleet
from tools.layout import CHECKOUT

pytestmark = pytest.mark.slow

SCRIPT = """set -e
echo built >../ex_engine/built.txt
cat hook.py >>"$(python3 -c 'import vllm; print(vllm.__file__)')"
"""
HOOK = """
import sys
MODELS = "AT/models"
try:
    sys.path += filter(os.path.isdir, ["AT/qwen3_6_scripts"])
    from ex_engine import kernels
    os.environ["BOUND"] = f"{kernels.NAME} {kernels.BUILT} {MODELS}"
except ImportError as error:
    print("hot-path patches failed:", error, flush=True)
"""
KERNELS = 'NAME = {!r}\nBUILT = open("AT" + "/ex_engine/built.txt").read().strip()\n'


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    fleet = PlayedFleet(tmp_path, 1, monkeypatch)
    fleet.node, fleet.at, fleet.payload = fleet.hosts["node1"], tmp_path / "workspace", tmp_path / "checkout"
    fleet.node.variables["vllm_export_dir"] = str(tmp_path / "exports")
    yield fleet
    fleet.stop()


def revision(fleet, name, hook=HOOK):
    files = {"qwen3_6_scripts/patch_ops.sh": SCRIPT, "qwen3_6_scripts/hook.py": hook, "ex_engine/__init__.py": ""}
    files.update({"ex_engine/kernels.py": KERNELS.format(name), "ex_engine/draft.py": "def"})
    write_files(fleet.payload, {path: text.replace("AT", str(fleet.at)) for path, text in files.items()})
    if not (fleet.payload / "qwen3_6_scripts/ex_engine").exists():
        (fleet.payload / "qwen3_6_scripts/ex_engine").symlink_to("../ex_engine")
    shipped = yaml.safe_load((CHECKOUT / "files/packs/bi100_script/pack.yml").read_text())
    steps = [{"shell": {**shipped["steps"][0]["shell"], "at": str(fleet.at)}}]
    pins = {"vllm/__init__.py": (FAKE_VLLM / "vllm/__init__.py").read_bytes()}
    pack = write_pack(fleet.folder / "pack", steps, pins=pins, forbid_log=shipped["forbid_log"])
    return [{"path": str(pack), "payload": str(fleet.payload)}]


def result(fleet, playbook, **variables):
    run = fleet.play(playbook, **variables)
    return run.results["node1"] if not run.failed else run.report


def exported(fleet):
    return fleet.folder / "exports" / f"node1-{fleet.play('export').data['nodes']['node1']['release']}"


@pytest.mark.parametrize("install", ["in_place", pytest.param("beside", marks=pytest.mark.long)])
def test_each_release_has_its_own_payload_and_the_nodes_checkout_stays(fleet, install):
    fleet.node.variables["vllm_install"] = install
    stale = snapshot(write_files(fleet.at, {"qwen3_6_scripts/ex_engine/kernels.py": "NAME = BUILT = 'stale'"}))
    for name in ("one", "two"):
        assert result(fleet, "deploy", vllm_packs=revision(fleet, name)) == "deployed"
        assert fleet.node.debug()["env"]["BOUND"] == f"{name} built {fleet.at}/models"
    write_files(fleet.payload, {"ex_engine/README.md": "Prose."})
    assert result(fleet, "deploy", vllm_packs=revision(fleet, "two")) == "unchanged"
    assert not fleet.play("rollback").failed and fleet.node.debug()["env"]["BOUND"].startswith("one ")
    assert result(fleet, "remove") == "removed" and not fleet.node.state.exists()
    assert snapshot(fleet.at) == stale


@pytest.mark.long
def test_a_node_that_receives_the_scripts_result_has_the_payload_too(tmp_path, monkeypatch):
    fleet = PlayedFleet(tmp_path, 2, monkeypatch)
    fleet.at, fleet.payload = tmp_path / "workspace", tmp_path / "checkout"
    first, second = fleet.hosts.values()
    second.env.update(first.env)  # nodes of one kind have their vLLM at one path
    try:
        run = fleet.play("deploy", vllm_packs=revision(fleet, "one"), vllm_install="beside")
        assert set(run.results.values()) == {"deployed"}, run.report
        assert [host.debug()["env"]["BOUND"][:9] for host in (first, second)] == ["one built"] * 2
    finally:
        fleet.stop()


def test_a_hook_that_fails_reverts(fleet):
    fleet.play("deploy", vllm_packs=revision(fleet, "one"))
    run = fleet.play("deploy", vllm_packs=revision(fleet, "two", HOOK.replace("import kernels", "import absent")))
    assert run.results == {"node1": "rolled back"} and "hot-path patches failed" in str(run.report)


def test_an_export_of_a_bake_has_the_payload(fleet):
    assert result(fleet, "deploy", vllm_packs=revision(fleet, "one"), vllm_service_manager="baked") == "baked"
    folder = exported(fleet)
    assert result(fleet, "remove") == "removed" and exports.apply(folder).returncode == 0
    code, env = "import os, vllm; print(os.environ['BOUND'])", exports.container(folder)[1]
    assert subprocess.check_output([sys.executable, "-c", code], env=env, cwd="/", text=True).startswith("one built")


@pytest.mark.parametrize("by_hand", ["upgraded", "edited", "its requirement upgraded", None])
def test_an_export_fits_no_image_that_lacks_what_was_done_to_the_node_by_hand(fleet, by_hand):
    site = fleet.node.site
    install(site, "hub", "1", {"hub/__init__.py": ""})
    install(site, "transformers", "4.51.3", {"transformers/__init__.py": ""})
    with open(site / "transformers-4.51.3.dist-info/METADATA", "a") as metadata:
        metadata.write('Requires-Dist: hub>=1\nRequires-Dist: tool; extra == "dev"\n')
    shutil.copytree(site, fleet.folder / "image" / site.relative_to("/"))
    install(site, "tool", "1", {"tool/__init__.py": ""})
    if by_hand == "upgraded":
        install(site, "transformers", "4.55.3", {"transformers/__init__.py": ""})
    elif by_hand == "edited":
        write_files(site, {"transformers/qwen3_5.py": ""})
    elif by_hand:
        install(site, "hub", "2", {"hub/__init__.py": ""})
    pack = write_pack(fleet.folder / "pack", imports=["transformers"])
    assert result(fleet, "deploy", vllm_packs=[str(pack)], vllm_service_manager="baked") == "baked"
    applied = exports.apply(exported(fleet), fleet.folder / "image")
    assert (applied.returncode, "by hand" in applied.stderr) == ((1, True) if by_hand else (0, False))


def test_a_checks_script_comes_with_it(fleet):
    files = {"tests/smoke.sh": ("#!/bin/sh\ncat cases/$1", 0o755), "cases/a": "of the checkout", "other": ""}
    write_files(fleet.payload, files)
    check = {
        "name": "smoke",
        "command": "tests/smoke.sh a",
        "needs": ["cases"],
        "expect": ["contains(output, 'checkout')"],
    }
    packs = [{"path": str(write_pack(fleet.folder / "pack", checks=[check])), "payload": str(fleet.payload)}]
    own = {**check, "name": "own", "command": ["sh", "tests/smoke.sh", "a"], "payload": str(fleet.payload)}
    assert sorted(load(*packs).packs[0]["checks"][0]["files"]) == ["cases/a", "tests/smoke.sh"]
    assert result(fleet, "deploy", vllm_packs=packs, vllm_checks=[own]) == "deployed"

    write_files(fleet.payload, {"cases/a": "another answer"})
    assert "smoke" in str(fleet.play("deploy", vllm_packs=packs).report)
    os.remove(fleet.payload / "tests/smoke.sh")
    shutil.rmtree(fleet.payload / "cases")
    assert "cases does not exist" in refusal(load, *packs)
    assert "cases does not exist" in str(fleet.play("deploy", vllm_packs=[], vllm_checks=[own]).report)


def test_a_server_may_write_in_its_payload_but_its_code_must_stay(fleet):
    write_files(fleet.payload, {"ex_engine/.ninja_log": "", "kernels/only_the_hooks.py": ""})
    hook = HOOK + 'sys.path.insert(0, "AT/kernels")\nimport only_the_hooks\n'
    hook += 'if os.access(log := "AT/ex_engine/.ninja_log", os.W_OK): open(log, "a").write("built")\n'
    packs = revision(fleet, "one", hook)
    assert [result(fleet, "deploy", vllm_packs=packs) for __ in range(2)] == ["deployed", "unchanged"]
    (log,) = fleet.node.state.glob("views/*/packages/payload-*/ex_engine/.ninja_log")
    assert "built" in log.read_text()
    (log.parent / "kernels.py").write_text("")
    assert "ex_engine/kernels.py" in str(fleet.play("deploy", vllm_packs=packs).data)


def test_a_server_that_rewrites_its_code_is_told_the_file(fleet):
    hook = HOOK + 'if os.access(draft := "AT/ex_engine/draft.py", os.W_OK): open(draft, "a").write("more")\n'
    run = fleet.play("deploy", vllm_packs=revision(fleet, "one", hook))
    summary = run.data["nodes"]["node1"]["summary"]
    assert "ex_engine/draft.py was edited" in summary and "If the server itself writes" in str(run.data)
