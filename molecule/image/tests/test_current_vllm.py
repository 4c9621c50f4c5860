"""The life of a server on real current vLLM, in an image like the official one, from a registry of our own.

It runs on this machine, as a plain process. A lab node's disk is an overlay, where an engine copies the whole image for
each container.
"""

import json
import subprocess
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support import containers
from tests.support.containers import SITE, Registry
from tests.support.fleet import Fleet, wait_for
from tests.support.pack_files import write_pack
from tools.layout import CHECKOUT, MODEL, RUNTIMES

CURRENT = CHECKOUT / "molecule" / "current"
OLD_KEY, KEY = "the-first-k3y", "the-second-k3y"
REQUEST = {"model": "smollm2", "prompt": "The capital of Italy is Rome. The capital of France is", "temperature": 0}
WRONG = "SiluAndMul.forward_native = staticmethod(lambda x: x[..., : x.shape[-1] // 2])\n"


@pytest.fixture
def engine(monkeypatch):
    with containers.running("docker") as made:
        monkeypatch.setenv("PATH", made.env["PATH"])
        yield made


@pytest.fixture
def registry(engine, tmp_path):
    made = Registry(tmp_path / "registry")
    yield made
    made.stop()


@pytest.fixture
def layers(tmp_path):
    """With their times, so that their bytecode holds."""
    (packages,) = (RUNTIMES / "0.36" / "lib").glob("*/site-packages")
    layer = tmp_path / "packages.tar"
    subprocess.run(["tar", "-cf", layer, "-C", packages, f"--transform=s,^\\.,{SITE[1:]},S", "."], check=True)
    yield [containers.layer_with("util-linux", "libgomp1", "libnuma1"), layer]
    layer.unlink()


@pytest.fixture
def fleet(engine, tmp_path):
    fleet = Fleet(tmp_path, 1)
    yield fleet
    fleet.stop()


def test_deploy_hotfix_revert_moved_tag_reboot_rollback_and_remove(engine, registry, layers, fleet, tmp_path):
    node = fleet.hosts["node1"]
    ref, first = registry.publish(engine, "vllm/vllm-openai:latest", "bare", layers=layers)
    node.variables = {
        **yaml.safe_load((CURRENT / "inventory/group_vars/gpu-nodes.yml").read_text()),
        "vllm_runtime": {"image": ref},
        "vllm_python": None,
        "vllm_env": {"OMP_NUM_THREADS": "1"},
        "vllm_model": str(MODEL),
        "vllm_api_key": KEY,
        "vllm_stop_timeout": 20,
    }
    hotfix = ["cpu_current", str(CURRENT / "packs" / "greeting")]

    def run(playbook, result, **variables):
        finished = fleet.run(playbook, **variables)
        assert finished.results == {"node1": result}, finished.output
        print(playbook, finished.data["nodes"]["node1"]["summary"], flush=True)
        return finished.output

    def complete(tokens, key=KEY):
        answer = node.http("/v1/completions", {**REQUEST, "max_tokens": tokens, "ignore_eos": True}, key, 1200)
        return json.loads(answer)

    def serving():
        (container,) = engine.containers()
        owner = json.loads(node.http("/v1/models", key=KEY))["data"][0]["owned_by"]
        return json.loads(engine("inspect", container))[0]["Image"], owner

    run("deploy", "deployed", vllm_api_key=[OLD_KEY, KEY])
    assert "Paris" in complete(2, OLD_KEY)["choices"][0]["text"] and serving() == (first, "vllm")

    before = engine.containers()
    assert fleet.run("deploy").status == 0 and engine.containers() == before
    with pytest.raises(urllib.error.HTTPError, match="401"):
        complete(2, OLD_KEY)

    with ThreadPoolExecutor(1) as pool:
        deploying = pool.submit(run, "deploy", "deployed", vllm_packs=hotfix)
        with pytest.raises(urllib.error.HTTPError, match="503"):  # the drain turns a request away, and cuts none
            while not deploying.done():
                assert complete(100)["usage"]["completion_tokens"] == 100
        deploying.result()
    assert serving() == (first, "the upgrade")

    wrong = write_pack(
        tmp_path / "wrong", [{"append": {"path": "vllm/model_executor/layers/activation.py", "content": WRONG}}]
    )
    assert fleet.run("pin", vllm_packs=[str(wrong)]).status == 0
    run("deploy", "rolled back", vllm_packs=[*hotfix, str(wrong)])
    assert serving() == (first, "the upgrade")

    second = registry.publish(engine, "vllm/vllm-openai:latest", "bare", layers=layers, files={"/version": "2"})[1]
    assert "its tag has moved" in run("deploy", "deployed", vllm_packs=hotfix)
    assert serving() == (second, "the upgrade")

    registry.stop()
    engine.stop()
    node.launcher("stop")
    assert node.launcher("start").returncode == 0  # as at boot, before its engine
    engine.start()
    wait_for(node.listens, 900)
    assert fleet.run("verify").status == 0
    assert serving() == (second, "the upgrade")

    run("rollback", "restored")
    assert serving() == (first, "the upgrade")

    run("remove", "removed")
    assert engine.containers() == [] and engine("images", "--quiet") == "" and not node.state.exists()
