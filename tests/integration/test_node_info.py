"""The probe through Ansible, and the probe and the builds on the oldest Python that a node may have."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._files.kernels import spec

from tests.support.kernels import ANSWER, LIBRARY, load_pack
from tests.support.nodes import corex_image, write
from tools.layout import CHECKOUT

pytestmark = pytest.mark.slow

PYTHON38 = os.environ.get("FLEETOPS_PYTHON38")
WHOLE_WAY = """
import base64, json, os, pathlib, shutil, sys
from ansible_collections.fleetops.vllm.plugins.module_utils._files.kernels import build, cache, plan, trials
from ansible_collections.fleetops.vllm.plugins.module_utils._runtime.runtime import Runtime
from ansible_collections.fleetops.vllm.plugins.module_utils._operations import preflight
from ansible_collections.fleetops.vllm.plugins.module_utils._probe import node
from ansible_collections.fleetops.vllm.plugins.module_utils._store.blobs import Blobs

corex, kernels, sources = json.load(sys.stdin)
facts = node.observe(sys.executable, {"COREX_HOME": corex})
(planned,) = plan.plan(kernels, facts, {})
builder, receiver, key = cache.Cache(os.path.abspath("one")), cache.Cache(os.path.abspath("two")), planned["key"]
build.build(planned, builder, sources.get, Runtime(sys.executable, facts["env"]))
pathlib.Path("parcel").write_bytes(base64.b64decode(builder.export(key)))
receiver.receive(key, "parcel", Blobs("blobs", "."))
builder.collect(set())
(file,) = receiver.result(key)["files"]
shutil.copy(receiver.file(key, file["sha"]), os.path.join(facts["env"]["PYTHONPATH"], file["path"]))
trials.try_loading(planned, receiver.result(key), Runtime(sys.executable, {}), facts["env"], None, 60, True)
print(json.dumps([facts["python"]["version"], builder.keys(), preflight.problems(facts, corex, {}, {}, corex)]))
"""


def node_info(tmp_path, *flags, **options):
    env = {**os.environ, "ANSIBLE_CALLBACK_RESULT_FORMAT": "json", "ANSIBLE_LOAD_CALLBACK_PLUGINS": "1"}
    argv = [Path(sys.executable).with_name("ansible"), "localhost", "-m", "fleetops.vllm.node_info", *flags]
    argv += ["-e", f"ansible_python_interpreter={sys.executable}", "-a", json.dumps(options), "--tree", tmp_path]
    subprocess.run(argv, cwd=CHECKOUT, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return json.loads((tmp_path / "localhost").read_text())


def test_the_module_reports_in_check_mode(tmp_path):
    result = node_info(tmp_path, "--check", env={"COREX_HOME": str(corex_image(tmp_path))}, preflight=True)
    assert (result["changed"], result["node"]["platform"], len(result["node"]["gpus"])) == (False, "corex", 8)


def test_the_preflight_lists_every_reason(tmp_path):
    corex = corex_image(tmp_path)
    write(corex / "bin/ixsmi.csv", "0, Iluvatar BI-V100, 32768 MiB, 0 MiB, 0 %, 0 C\n")
    options = {"env": {"COREX_HOME": str(corex)}, "model": "/absent", "args": {"tensor_parallel_size": 4}}
    result = node_info(tmp_path, preflight=True, **options)
    for expected, problem in zip(
        ("needs 4 GPUs", "is sick", "/absent does not exist"), result["problems"], strict=True
    ):
        assert expected in problem
        assert problem in result["msg"]


@pytest.mark.skipif(not PYTHON38, reason="needs FLEETOPS_PYTHON38")
def test_python_38_probes_builds_passes_on_and_loads(tmp_path):
    kernel = {**LIBRARY, "sources": ["a.cu"], "dest": "vllm/libexample.so", "exports": ["answer"]}
    bundle = load_pack(tmp_path / "pack", [kernel], {"a.cu": ANSWER})
    kernels = bundle.packs[0]["kernels"]
    request = [str(corex_image(tmp_path)), kernels, {sha: str(bundle.sources[sha]) for sha in spec.blobs(kernels[0])}]
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(CHECKOUT / "collections")}
    printed = subprocess.check_output(
        [PYTHON38, "-B", "-c", WHOLE_WAY], input=json.dumps(request), text=True, cwd=tmp_path, env=env
    )
    version, kept, (problem,) = json.loads(printed)
    assert (version[:4], kept) == ("3.8.", [])
    assert "config.json is missing" in problem
