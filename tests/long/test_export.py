"""Real vLLM answers from an export that was unpacked over a fresh copy of the vendor's files."""

import json
import os
import shutil
import signal
import subprocess
from urllib.error import HTTPError

import pytest

from tests.integration.install.test_installed import use_real_vllm
from tests.support import exports
from tests.support.fleet import Fleet, wait_for
from tests.support.pack_files import write_pack
from tests.support.patch_node import edit
from tools import install

KEY = "key-of-the-export"


def ask(node):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"model": "smollm2", "messages": question, "temperature": 0, "max_tokens": 12}
    answer = json.loads(node.http("/v1/chat/completions", body, key=KEY))
    with pytest.raises(HTTPError, match="401"):  # vLLM itself leaves this one open
        node.http("/tokenize", {"model": "smollm2", "prompt": "a"})
    return answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]


def test_real_vllm_answers_from_the_archive(tmp_path):
    fleet = Fleet(tmp_path, 1)
    node = fleet.hosts["node1"]
    use_real_vllm(node)
    template = edit("model:tokenizer_config.json", "a helpful AI assistant", "a helpful and very exact AI assistant")
    node.variables["vllm_packs"].append(str(write_pack(tmp_path / "template", [template])))
    node.variables["vllm_api_key"] = KEY
    try:
        assert fleet.run("deploy").results == {"node1": "deployed"}
        deployed = ask(node)
        exported = fleet.run("export", vllm_export_dir=str(tmp_path / "exports"))
        print(exported.output)
        assert exported.results == {"node1": "exported"}
    finally:
        fleet.stop()
    (folder,) = (tmp_path / "exports").iterdir()
    shutil.rmtree(node.state)
    shutil.rmtree(node.site)
    install.copy_vllm(node.site)

    applied = exports.apply(folder)
    assert applied.returncode == 0, applied.stderr
    command, env = exports.container(folder)
    with subprocess.Popen(
        command, env={**env, "HOME": str(tmp_path), "VLLM_API_KEY": KEY}, cwd=folder, start_new_session=True
    ) as server:
        try:
            wait_for(lambda: server.poll() is not None or node.listens(), timeout=600)
            assert ask(node) == deployed and "Paris" in deployed[0]
        finally:
            os.killpg(server.pid, signal.SIGKILL)  # with its workers
