"""bi100_script and its inventory, on scripts with the habits of the checkout's revisions."""

import os
import venv

import pytest
import yaml
from ansible_collections.fleetops.vllm.plugins.module_utils._files.plan import Plan
from ansible_collections.fleetops.vllm.plugins.module_utils._files.session import open_session

from tests.integration.patch.conftest import either_way, nothing_is_scratch, privileged, unprivileged  # noqa: F401
from tests.support.pack_files import load, write_files
from tests.support.patch_node import Node, install, snapshot, write_archive, write_wheel
from tests.support.played_fleet import PlayedFleet
from tools.layout import CHECKOUT

pytestmark = pytest.mark.slow

NOISE = "import sys; print('WARNING:tensorflow:Deprecation warnings have been disabled', file=sys.stderr)\n"
WHEEL = {
    "transformers/__init__.py": "",
    "transformers/models/__init__.py": "",
    "transformers-4.55.3.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "transformers-4.55.3.dist-info/entry_points.txt": "[console_scripts]\ntransformers-cli = transformers:main\n",
}
# No ex_engine/ and no binary. The index is a folder that does not exist.
SCRIPT = """#!/bin/bash
set -eo pipefail
cd /workspace/qwen3_6_scripts
pip install transformers==4.55.3 -i file:///workspace/no-index/simple --timeout 30
python3 -c 'import site; print("site=" + site.getsitepackages()[0])' >/workspace/found.env
. ../found.env
cp -r qwen3_5 "$site/transformers/models/"
vllm=$(python3 -c 'import vllm; print(vllm.__path__[0])')
install -D qwen3_5.py "$vllm/model_executor/models/qwen3_5.py"
python3 -m compileall -q .
"""


@pytest.mark.usefixtures("either_way", "nothing_is_scratch")
def test_a_revision_without_ex_engine_or_binaries_that_installs_from_an_index(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    node = Node(tmp_path, tmp_path / "venv/bin/python")
    install(node.site, "vllm", "0.6.3", {"vllm/__init__.py": NOISE})
    (purelib,) = (tmp_path / "venv/lib").glob("*/site-packages")
    (node.site / "pip").symlink_to(os.path.dirname(pytest.importorskip("pip").__file__))
    old = {"transformers/__init__.py": "", "transformers/old.py": "", "../../../bin/transformers-cli": "old"}
    install(purelib, "transformers", "4.51.3", old)
    files = {"patch_ops.sh": SCRIPT, "qwen3_5.py": "", "qwen3_5/__init__.py": ""}
    write_wheel(write_files(tmp_path / "checkout/qwen3_6_scripts", files) / "wheels", "transformers", "4.55.3", WHEEL)
    before = snapshot(tmp_path / "venv")

    entry = {"name": "bi100_script", "payload": str(tmp_path / "checkout")}
    options, sources = node.options(entry, archive=str(tmp_path / "archive"))
    options["packs"][0]["pins"] = {}  # they are of the vendor's files
    write_archive(options["archive"], sources)
    with open_session(options, "service", {"PATH": os.environ["PATH"], **options["env"]}, read_only=True) as session:
        plan = Plan(session.survey, session.blobs, options["packs"])
        tree = plan.trees[0]
        assert tree.version("transformers") == "4.55.3" and not tree.exists("transformers/old.py")
        assert tree.exists("vllm/model_executor/models/qwen3_5.py") and not tree.carried
    assert "transformers.models.qwen3_5" in plan.imports and not plan.warnings + load(entry).warnings
    assert snapshot(tmp_path / "venv") == before


def test_the_inventory_deploys_a_stack_that_survives_only_one_prefill(tmp_path, monkeypatch):
    shipped = yaml.safe_load((CHECKOUT / "inventories/bi100/group_vars/gpu-nodes/main.yml").read_text())
    assert shipped["vllm_load"]["concurrency"] == 1
    fleet = PlayedFleet(tmp_path, 1, monkeypatch)
    try:
        run = fleet.deploy(1, "thinks one_prefill", **{name: shipped[name] for name in ("vllm_agreement", "vllm_load")})
        assert run.results == {"node1": "deployed"}, run.report
    finally:
        fleet.stop()
