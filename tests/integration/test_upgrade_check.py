"""Each kind of step meets a later vLLM."""

import json
import subprocess
import zipfile

import pytest

from tests.support.fleet import Fleet, Run
from tests.support.pack_files import sha, write_files, write_pack
from tests.support.patch_node import edit
from tests.support.player import Player

pytestmark = pytest.mark.slow

FIX = "    return min(tokens, limit_of_the_model - reserved_for_output)\n"
OLD = {
    "vllm/__init__.py": "",
    "vllm/same.py": "x = 1\nassert x\n",
    "vllm/later.py": "def cap(tokens):\n    return tokens\n\n\nmax = 25\nx = 1\nassert slow_path(x)\ny = 0\n",
    "vllm/gone.py": "def helper(): ...\n",
}
NEW = {
    "vllm/__init__.py": "",
    "vllm/same.py": OLD["vllm/same.py"],
    "vllm/later.py": f"def cap(tokens, _):\n{FIX}\n\nmax = 25\nx = 3\nassert slow_path(x, 1)\ny = 0\n",
    "vllm/added.py": "ADDED = 1\n",
}
SCRIPT = """import pathlib, importlib.util
file = pathlib.Path(importlib.util.find_spec('vllm').origin).with_name('later.py')
file.write_text(file.read_text().replace('y = 0', 'y = 1'))
"""
HEAD = "--- a/vllm/later.py\n+++ b/vllm/later.py\n"
FILES = {
    "fix.patch": f"{HEAD}@@ -1,3 +1,3 @@\n def cap(tokens):\n-    return tokens\n+{FIX} \n",
    "other.patch": f"{HEAD}@@ -5,3 +5,3 @@\n max = 25\n-x = 1\n+x = 2\n assert slow_path(x)\n",
    "added.patch": "--- /dev/null\n+++ b/vllm/added.py\n@@ -0,0 +1 @@\n+ADDED = 1\n",
    "script.py": SCRIPT,
    "torchy.py": "import torch\n",
}
MOVED = edit("vllm/later.py", "y = 0", "y = 1")


def wheel(folder, name="vllm", version="2.0", files=NEW):
    path, metadata = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in files.items():
            archive.writestr(member, content)
        archive.writestr(f"{metadata}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        archive.writestr(f"{metadata}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    return path


def check(pack, to, check_mode=False, hosts=("node1",), **variables):
    """No node can be reached: there is nothing to execute with."""
    inventory = {host: {"vllm_packs": [str(pack)], "vllm_upgrade_to": to, **variables} for host in hosts}
    return Player(inventory, None, None, check_mode).play("upgrade_check")


def findings(run):
    return [
        (each["verdict"], "\n".join(each.get("details", [])))
        for each in run.data["nodes"]["node1"]["upgrade"]["findings"]
    ]


def copy(dest, content):
    return {"copy": {"dest": dest, "content": content}}


@pytest.mark.parametrize(
    ("step", "verdict", "detail"),
    [
        (edit("vllm/same.py", "x = 1", "x = 2"), "applies", ""),
        (MOVED, "new pins", ""),
        (edit("vllm/later.py", "    return tokens\n", FIX), "upstream", ""),
        (edit("vllm/later.py", "x = 1", "x = 2"), "conflicts", "Nearest text, at line 6:\n    x = 3"),
        (edit("vllm/later.py", "assert slow_path(x)\ny = 0", "y = 0"), "conflicts", "Nearest"),
        (edit("vllm/later.py", "import something_else\ny = 0", "y = 0"), "upstream", ""),
        (edit("vllm/gone.py", "...", "pass"), "conflicts", "does not exist"),
        ({"diff": {"src": "fix.patch"}}, "upstream", "lines around"),
        ({"diff": {"src": "added.patch"}}, "upstream", ""),
        ({"diff": {"src": "other.patch"}}, "conflicts", "'x = 3\\n'"),
        ({"append": {"path": "vllm/added.py", "content": "ADDED = 1\n"}}, "upstream", ""),
        ({"append": {"path": "vllm/same.py", "content": "x = 1\n"}}, "applies", ""),
        ({"delete": {"path": "vllm/gone.py"}}, "upstream", ""),
        (copy("vllm/added.py", "ADDED = 1\n"), "upstream", ""),
        (copy("vllm/later.py", "ours"), "new pins", "undoes what is new"),
        (copy("vllm/gone.py", "ours"), "conflicts", "does not have"),
        (copy("vllm/ours.py", "from .gone import helper\n"), "conflicts", "imports vllm.gone"),
        (copy("ours.py", "from vllm.later import cap, floor\n"), "conflicts", "imports floor from"),
        (copy("ours.py", "from vllm import same\nif 0:\n import vllm.gone\n"), "applies", ""),
        ({"script": {"src": "script.py"}}, "new pins", ""),
        ({"script": {"src": "torchy.py"}}, "not checked", "imports torch"),
        (edit("transformers/a.py", "a", "b"), "not checked", "transformers==VERSION"),
        (edit("model:config.json", "a", "b"), "not checked", "changes the model"),
        ({**MOVED, "when": {"vllm": "<2"}}, "skipped", "vllm<2"),
    ],
)
def test_the_verdict_of_a_step(tmp_path, step, verdict, detail):
    run = check(write_pack(tmp_path / "pack", [step], FILES, OLD), str(wheel(tmp_path)))
    ((found, details),) = findings(run)
    assert found == verdict and detail in details
    assert bool(run.failed) == (verdict == "conflicts")


def test_pins_are_written_on_request_and_only_for_steps_that_apply(tmp_path):
    steps = [MOVED, edit("vllm/added.py", "nothing", "else")]
    pack = write_pack(tmp_path / "pack", steps, pins=OLD, requires={"packages": {"vllm": "==1.0"}})
    to, before = str(wheel(tmp_path)), (pack / "pins.sha256").read_text()
    run = check(pack, to, hosts=("node1", "node2"))
    assert run.report.count("On vLLM 2.0:") == 1 and run.failed == ["node1", "node2"]
    check(pack, to, check_mode=True, vllm_write_pins=True)
    check(pack, to, vllm_write_pins="false")
    assert (pack / "pins.sha256").read_text() == before
    check(pack, to, vllm_write_pins=True)
    assert (pack / "pins.sha256").read_text() == f"{before}{sha(NEW['vllm/later.py'])}  vllm/later.py\n"
    assert [verdict for verdict, __ in findings(check(pack, to))] == ["conflicts", "applies", "conflicts"]


def test_a_lock_gives_the_packages_that_the_steps_read_and_the_versions_of_the_rest(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    wheels = [wheel(tmp_path), wheel(tmp_path, "other", "3.0", {"other/__init__.py": "a\n"})]
    hashes = [f" \\\r\n    --hash=sha256:{sha(each.read_bytes())}\r\n    # via us\r\n" for each in wheels]
    lock = f"\ufeff--find-links .\r\nvLLM==2.0{hashes[0]}other==3.0{hashes[1]}torch==2.9+cpu\r\n"
    write_files(tmp_path, {"lock.txt": lock, "wrong.txt": lock.replace(sha(wheels[0].read_bytes()), "0" * 64)})
    pack = write_pack(
        tmp_path / "pack", [edit("other/__init__.py", "a", "b")], requires={"packages": {"torch": "<2.5"}}
    )
    required, step = findings(check(pack, {"lock": str(tmp_path / "lock.txt")}))
    assert "This is torch 2.9+cpu" in required[1] and step[0] == "new pins"
    assert "DO NOT MATCH THE HASHES" in check(pack, str(tmp_path / "wrong.txt")).data["nodes"]["node1"]["failure"]


def test_what_is_no_vllm_is_refused(tmp_path):
    pack, cut = write_pack(tmp_path / "pack", [MOVED]), tmp_path / "cut.whl"
    cut.write_bytes(wheel(tmp_path).read_bytes()[:-40])
    for to, cause in (
        (None, "is not set"),
        (0.1, "in quotes"),
        ("latest", "does not exist"),
        (str(cut), "not a sound wheel"),
        (str(pack), "holds no vLLM"),
        (str(pack / "pack.yml"), "is no lock"),
        ([str(wheel(tmp_path)), str(wheel(tmp_path, version="3.0"))], "names vllm twice"),
    ):
        assert cause in check(pack, to).summary("node1")


def test_ansible_runs_it_for_a_version_without_any_node(tmp_path):
    wheel(tmp_path)
    fleet, variables = Fleet(tmp_path, 0), {"vllm_packs": [str(write_pack(tmp_path / "pack", [MOVED], pins=OLD))]}
    options = fleet.options()
    options["env"].update(PIP_NO_INDEX="1", PIP_FIND_LINKS=str(tmp_path))
    command = [*fleet.command("upgrade_check")[:2], "-e", json.dumps(variables), "-e", "vllm_upgrade_to=2.0"]
    run = Run(subprocess.run(command, check=False, **options))
    assert run.status == 0 and run.results == {"localhost": "to update"}
    assert "new pins  pack  step 1 (edit vllm/later.py)" in run.output
